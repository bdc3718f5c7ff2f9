// Between the fp32 of a tile and codes in memory: scales and rounding.

// Codes are read and written in bursts, which the processor's own prefetcher follows too late.
ZPP_INLINE void prefetch_codes(const uint8_t* current) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(current) + 2048));
}

// Lane i of the result is the sum, or the largest, of the lanes of vectors[i].
template <bool Sum, int Count = kLanes>
ZPP_INLINE I across_lanes(const I* vectors) {
  if constexpr (Count == 1) {
    return *vectors;
  } else {
    constexpr int kHalf = Count / 2;
    const I a = across_lanes<Sum, kHalf>(vectors), b = across_lanes<Sum, kHalf>(vectors + kHalf);
    const I second = (positions(0) & kHalf) != 0;
    const I own = second ? b : a, other = as_int(swap<kHalf>(as_float(second ? a : b)));
    return Sum ? own + other : greater(own, other);
  }
}

// A vector for each block of a tile, and zeros up to a multiple of kLanes.
struct Partials {
  I of_block[kMaxGroups];

  ZPP_INLINE explicit Partials(int blocks) {
    if (blocks % kLanes == 0) return;
    ZPP_UNROLL for (int i = 0; i < kLanes; ++i) of_block[blocks / kLanes * kLanes + i] = I{};
  }
};

// Finds the scales, for many blocks at once so that no division holds up the rest. A block that is
// not finite gets a NaN, and is then rounded as if it were zeros.
inline void find_scales(const Problem& problem, Tile& tile, float* inverses) {
  const int blocks = tile.block_count();
  Partials peaks(blocks);
  for (int block = 0; block < blocks; ++block) {
    I peak = I{};
    for (int g = tile.begin(block), end = tile.end(block); g < end; ++g) {
      I own = magnitude_bits(tile.groups[g][0]);
      ZPP_UNROLL for (int i = 1; i < kVectors; ++i) {
        own = greater(own, magnitude_bits(tile.groups[g][i]));
      }
      peak = greater(peak, own);
    }
    peaks.of_block[block] = peak;
  }
  for (int block = 0; block < blocks; block += kLanes) {
    const I peak = across_lanes<false>(peaks.of_block + block);
    const F scales = block_scale(peak, problem.format.top, is_balanced(problem));
    write(tile.scales + block, scales);
    write(inverses + block, peak < kInfinityBits ? 1.0f / scales : F{});
  }
  for (int block = 0; block < blocks; ++block) {
    if (__builtin_expect(read<int32_t>(inverses + block) != 0, true)) continue;
    for (int g = tile.begin(block); g < tile.end(block); ++g) {
      for (F& x : tile.groups[g]) x = F{};
    }
  }
}

template <typename Codec, bool Stochastic>
void round_blocks(const Problem& problem, Tile& __restrict tile, uint8_t* __restrict target) {
  const Codec codec(problem.format);
  float inverses[kMaxGroups];
  find_scales(problem, tile, inverses);
  for (int g = 0, end = tile.group_count(); g < end; ++g, target += 4 * Codec::kBits) {
    tile.prefetch(kSecondStage, g);
    prefetch_codes(target);
    const F inverse = splat(inverses[g >> tile.block_shift]);
    I codes[kVectors];
    Words words;
    ZPP_UNROLL for (int i = 0; i < kVectors; ++i) {
      const F x = tile.groups[g][i] * inverse;
      codes[i] = Stochastic ? codec.stochastic(x, noise(tile.noise_words[g], positions(i)))
                            : codec.nearest(x);
      if (i % 2) words[i / 2] = to_words(codes[i - 1], codes[i]);
    }
    pack<Codec::kBits>(target, words);
  }
}

template <typename Codec>
void fit_blocks(const Problem& problem, Tile& __restrict tile, uint8_t* __restrict target) {
  const Codec codec(problem.format);
  const int blocks = tile.block_count();
  float inverses[kMaxGroups];
  int32_t energies[kMaxGroups], limits[Codec::kMagnitudes][kMaxGroups];
  Partials sums(blocks);
  find_scales(problem, tile, inverses);
  Words rounded[kMaxGroups];
  for (int block = 0; block < blocks; ++block) {
    const F inverse = splat(inverses[block]);
    I energy = splat(0);
    for (int g = tile.begin(block), end = tile.end(block); g < end; ++g) {
      tile.prefetch(kSecondStage, g);
      ZPP_UNROLL for (int i = 0; i < kVectors; i += 2) {
        const W x = to_words(round_to_int(tile.groups[g][i] * inverse),
                             round_to_int(tile.groups[g][i + 1] * inverse));
        energy += dot(x, x);
        rounded[g][i / 2] = x;
      }
    }
    sums.of_block[block] = energy;
  }
  const int block_size = kGroupSize << tile.block_shift;
  for (int block = 0; block < blocks; block += kLanes) {
    const I counts = lesser(tile.size - (positions(0) + block) * block_size, splat(block_size));
    const I energy = across_lanes<true>(sums.of_block + block);
    write(energies + block, energy);
    for (int k = 0; k < Codec::kMagnitudes - 1; ++k) {
      write(limits[k] + block, codec.limit(k, energy, counts));
    }
  }
  for (int block = 0; block < blocks; ++block) {
    typename Codec::Limits own;
    for (int k = 0; k < Codec::kMagnitudes - 1; ++k) own[k] = splat_word(limits[k][block]);
    I overlap = splat(0);
    for (int g = tile.begin(block), end = tile.end(block); g < end; ++g) {
      Words codes;
      ZPP_UNROLL for (int i = 0; i < kVectors / 2; ++i) {
        codes[i] = codec.nearest(rounded[g][i], own, overlap);
      }
      pack<Codec::kBits>(target + g * 4 * Codec::kBits, codes);
    }
    sums.of_block[block] = overlap;
  }
  for (int block = 0; block < blocks; block += kLanes) {
    const I energy = read<I>(energies + block), overlap = across_lanes<true>(sums.of_block + block);
    write(tile.scales + block, Codec::unbiased_scale(load(tile.scales + block), energy, overlap));
  }
}

template <typename Codec>
void write_codes(const Problem& problem, Tile& tile, uint8_t* target) {
  if constexpr (Codec::kFitsScale) {
    fit_blocks<Codec>(problem, tile, target);
  } else if (problem.stochastic) {
    round_blocks<Codec, true>(problem, tile, target);
  } else {
    round_blocks<Codec, false>(problem, tile, target);
  }
}

template <typename Codec, bool Shifted>
void read_levels(const Problem& problem, Tile& __restrict tile, const uint8_t* source) {
  const Codec codec(problem.format);
  for (int g = 0, end = tile.group_count(); g < end; ++g, source += 4 * Codec::kBits) {
    tile.prefetch(kFirstStage, g);
    prefetch_codes(source);
    ZPP_UNROLL for (int i = 0; i < kVectors; ++i) {
      const F level = codec.level(unpack<Codec::kBits>(source, i));
      tile.groups[g][i] =
          Shifted ? without_noise(level, noise(tile.noise_words[g], positions(i))) : level;
    }
  }
}

template <typename Codec>
void read_codes(const Problem& problem, Tile& tile, uint8_t* source) {
  if (is_shifted(problem)) {
    read_levels<Codec, true>(problem, tile, source);
  } else {
    read_levels<Codec, false>(problem, tile, source);
  }
}
