// The CPU kernel. An instruction set includes this after its primitives; see Note [Lanes].
//
// Each tile passes through fp32 in the cache, in two stages. One knows the dtype and the rotation,
// and the other the format, so no code is compiled for every combination of them.
#include "../codecs.h"

constexpr int kMaxGroups = kMaxBlockSize / kGroupSize;

struct Tile {
  Group groups[kMaxGroups];
  I peaks[kMaxGroups];  // Of each group, lane by lane.
  uint32_t signs[kMaxGroups];
  float scales[kMaxGroups];
  int size;          // In elements.
  int block_shift;   // From a group's index to its block's.
  int64_t position;  // The index of its first group among those of all rows.
  uintptr_t next_values;
  int group_bytes;  // Of values.

  // The stage that works on codes leaves memory idle, so it asks for the next tile's values.
  ZPP_INLINE void prefetch(int group) const {
    const uintptr_t address = next_values + group * group_bytes;
    __builtin_prefetch(reinterpret_cast<const void*>(address));
    __builtin_prefetch(reinterpret_cast<const void*>(address + group_bytes / 2));
  }

  ZPP_INLINE int group_count() const { return ceil_shift(size, 5); }
  ZPP_INLINE int block_count() const { return ceil_shift(group_count(), block_shift); }
  ZPP_INLINE int begin(int block) const { return block << block_shift; }
  ZPP_INLINE int end(int block) const {
    return begin(block + 1) < group_count() ? begin(block + 1) : group_count();
  }
};

template <int Stride = 1>
ZPP_INLINE void hadamard(Group& group) {
  if constexpr (Stride < kLanes) {
    const F sides = (positions(0) & Stride) == 0 ? splat(1.0f) : splat(-1.0f);
    ZPP_UNROLL for (F& x : group) x = multiply_add(x, sides, swap<Stride>(x));
  } else {
    ZPP_UNROLL for (int i = 0; i < kVectors; ++i) {
      if (i & Stride / kLanes) continue;
      const F low = group[i], high = group[i + Stride / kLanes];
      group[i] = low + high;
      group[i + Stride / kLanes] = low - high;
    }
  }
  if constexpr (2 * Stride < kGroupSize) hadamard<2 * Stride>(group);
}

// ±1 / Divisor, negative in the lanes whose bit of `word` is set.
template <int Divisor>
ZPP_INLINE F signs(uint32_t word, int vector) {
  if constexpr (kLanes > 8) {
    const U on_top = (U{} + word) << as_unsigned(31 - positions(vector));
    return as_float(as_int(splat(1.0f / Divisor)) | (as_signed(on_top) & kSignBit));
  } else {
    struct Patterns {
      alignas(F) float rows[1 << kLanes][kLanes] = {};
      constexpr Patterns() {
        for (int bits = 0; bits < 1 << kLanes; ++bits) {
          for (int i = 0; i < kLanes; ++i) rows[bits][i] = (bits >> i & 1 ? -1.0f : 1.0f) / Divisor;
        }
      }
    };
    static constexpr Patterns kPatterns;
    return load(kPatterns.rows[word >> vector * kLanes & ((1 << kLanes) - 1)]);
  }
}

// Groups [begin, end) of a tile, from the values at `source`.
template <typename T, bool Rotate>
void widen(Tile& tile, int begin, int end, const T* source) {
  for (int g = begin; g < end; ++g, source += kGroupSize) {
    Group group;
    ZPP_UNROLL for (int i = 0; i < kVectors; ++i) {
      group[i] = load(source + i * kLanes);
      if constexpr (Rotate) group[i] *= signs<kGroupSize>(tile.signs[g], i);
    }
    if constexpr (Rotate) hadamard(group);
    I peak = magnitude_bits(group[0]);
    ZPP_UNROLL for (int i = 0; i < kVectors; ++i) {
      peak = greater(peak, magnitude_bits(group[i]));
      tile.groups[g][i] = group[i];
    }
    tile.peaks[g] = peak;
  }
}

template <typename T, bool Rotate, bool Add>
void narrow(const Tile& tile, int begin, int end, T* target) {
  const int block_shift = tile.block_shift;
  for (int g = begin; g < end; ++g, target += kGroupSize) {
    Group group;
    ZPP_UNROLL for (int i = 0; i < kVectors; ++i) group[i] = tile.groups[g][i];
    if constexpr (Rotate) hadamard(group);
    const F scale = splat(tile.scales[g >> block_shift]);
    ZPP_UNROLL for (int i = 0; i < kVectors; ++i) {
      group[i] *= Rotate ? scale * signs<1>(tile.signs[g], i) : scale;
      if constexpr (Add) group[i] += load(target + i * kLanes);
    }
    store(target, group);
  }
}

template <typename T>
void read_values(const Problem& problem, Tile& tile, void* values) {
  const T* source = static_cast<const T*>(values);
  const int whole = tile.size / kGroupSize, rest = tile.size % kGroupSize;
  (problem.rotate ? widen<T, true> : widen<T, false>)(tile, 0, whole, source);
  if (rest == 0) return;
  T padded[kGroupSize] = {};
  std::memcpy(padded, source + whole * kGroupSize, rest * sizeof(T));
  float tail[kGroupSize];
  const float gain = problem.rotate ? kTailGain : 1.0f;
  for (int i = 0; i < kGroupSize; i += kLanes) write(tail + i, load(padded + i) * gain);
  widen<float, false>(tile, whole, whole + 1, tail);
}

template <typename T, bool Add>
void write_values(const Problem& problem, Tile& tile, void* values) {
  T* target = static_cast<T*>(values);
  const int whole = tile.size / kGroupSize, rest = tile.size % kGroupSize;
  (problem.rotate ? narrow<T, true, Add> : narrow<T, false, Add>)(tile, 0, whole, target);
  if (rest == 0) return;
  T padded[kGroupSize] = {};
  if constexpr (Add) std::memcpy(padded, target + whole * kGroupSize, rest * sizeof(T));
  for (F& x : tile.groups[whole]) x *= problem.rotate ? kInverseTailGain : 1.0f;
  narrow<T, false, Add>(tile, whole, whole + 1, padded);
  std::memcpy(target + whole * kGroupSize, padded, rest * sizeof(T));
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
ZPP_INLINE void find_scales(Tile& tile, float top, float* inverses) {
  const int blocks = tile.block_count();
  Partials peaks(blocks);
  for (int block = 0; block < blocks; ++block) {
    I peak = I{};
    for (int g = tile.begin(block); g < tile.end(block); ++g) peak = greater(peak, tile.peaks[g]);
    peaks.of_block[block] = peak;
  }
  for (int block = 0; block < blocks; block += kLanes) {
    const I peak = across_lanes<false>(peaks.of_block + block);
    const F scales = block_scale(peak, top);
    write(tile.scales + block, scales);
    write(inverses + block, peak < kInfinityBits ? 1.0f / scales : F{});
  }
}

ZPP_INLINE F inverse_scale(Tile& tile, const float* inverses, int block) {
  if (__builtin_expect(read<int32_t>(inverses + block) == 0, false)) {
    for (int g = tile.begin(block); g < tile.end(block); ++g) {
      for (F& x : tile.groups[g]) x = F{};
    }
  }
  return splat(inverses[block]);
}

template <typename Codec, bool Stochastic>
void round_blocks(const Problem& problem, Tile& tile, uint8_t* __restrict target) {
  const Codec codec(problem.format);
  const int blocks = tile.block_count();
  float inverses[kMaxGroups];
  find_scales(tile, problem.format.top, inverses);
  for (int block = 0; block < blocks; ++block) {
    const F inverse = inverse_scale(tile, inverses, block);
    for (int g = tile.begin(block), end = tile.end(block); g < end; ++g) {
      tile.prefetch(g);
      const uint32_t word = noise_word(problem.noise_key, tile.position + g);
      I codes[kVectors];
      Words words;
      ZPP_UNROLL for (int i = 0; i < kVectors; ++i) {
        const F x = tile.groups[g][i] * inverse;
        codes[i] = Stochastic ? codec.stochastic(x, noise(word, positions(i))) : codec.nearest(x);
        if (i % 2) words[i / 2] = to_words(codes[i - 1], codes[i]);
      }
      pack<Codec::kBits>(target + g * 4 * Codec::kBits, words);
    }
  }
}

template <typename Codec>
void fit_blocks(const Problem& problem, Tile& tile, uint8_t* __restrict target) {
  const Codec codec(problem.format);
  const int blocks = tile.block_count();
  float inverses[kMaxGroups];
  int32_t energies[kMaxGroups], limits[Codec::kMagnitudes][kMaxGroups];
  Partials sums(blocks);
  find_scales(tile, problem.format.top, inverses);
  Words rounded[kMaxGroups];
  for (int block = 0; block < blocks; ++block) {
    const F inverse = inverse_scale(tile, inverses, block);
    I energy = splat(0);
    for (int g = tile.begin(block), end = tile.end(block); g < end; ++g) {
      tile.prefetch(g);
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

template <typename Codec>
void read_codes(const Problem& problem, Tile& __restrict tile, uint8_t* source) {
  const Codec codec(problem.format);
  for (int g = 0, end = tile.group_count(); g < end; ++g, source += 4 * Codec::kBits) {
    tile.prefetch(g);
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(source) + 2048));
    ZPP_UNROLL for (int i = 0; i < kVectors; ++i) {
      tile.groups[g][i] = codec.level(unpack<Codec::kBits>(source, i));
    }
  }
}

using ValueStage = void(const Problem&, Tile&, void*);
using CodeStage = void(const Problem&, Tile&, uint8_t*);

template <typename T>
ValueStage* value_stage(Action action) {
  if (action == Action::kEncode) return read_values<T>;
  return action == Action::kAdd ? write_values<T, true> : write_values<T, false>;
}

template <typename Codec>
struct Encoding {
  static CodeStage* get() { return write_codes<Codec>; }
};

template <typename Codec>
struct Decoding {
  static CodeStage* get() { return read_codes<Codec>; }
};

bool run_tiles(const Problem& problem, int64_t first, int64_t last) {
  const bool encode = problem.action == Action::kEncode;
  CodeStage* const on_codes =
      encode ? for_codec<Encoding>(problem.format) : for_codec<Decoding>(problem.format);
  ValueStage* const on_values =
      problem.dtype == Dtype::kFloat32    ? value_stage<float>(problem.action)
      : problem.dtype == Dtype::kBfloat16 ? value_stage<Bfloat16>(problem.action)
                                          : value_stage<Float16>(problem.action);
  if (!on_codes) return false;

  Tile tile;
  tile.block_shift = problem.block_shift - 5;
  // The stages take whole groups, so the codes of a tile with a short one pass through here.
  uint8_t padded[kMaxGroups * 4 * kMaxBits];
  const int64_t tile_size = int64_t{1} << tile_shift(problem);
  int64_t row = first / tiles_per_row(problem), column = first % tiles_per_row(problem) * tile_size;
  for (; first < last; ++first, column += tile_size) {
    if (column >= problem.columns) ++row, column = 0;
    tile.size = problem.columns - column < tile_size ? problem.columns - column : tile_size;
    tile.position = group_index(problem, row, column);
    for (int i = 0; problem.rotate && i * kLanes < tile.group_count(); ++i) {
      const U counters = as_unsigned(positions(i)) + static_cast<uint32_t>(column / kGroupSize);
      write(tile.signs + i * kLanes, keyed_hash(problem.sign_key, counters));
    }
    void* values = static_cast<char*>(problem.values) +
                   (row * problem.columns + column) * value_bytes(problem);
    uint8_t* codes =
        problem.codes + row * code_bytes(problem, problem.columns) + code_bytes(problem, column);
    float* scales =
        problem.scales + row * blocks_per_row(problem) + (column >> problem.block_shift);
    tile.group_bytes = kGroupSize * value_bytes(problem);
    tile.next_values = reinterpret_cast<uintptr_t>(values) + tile_size * value_bytes(problem);
    const bool whole = tile.size % kGroupSize == 0;
    const int bytes = code_bytes(problem, tile.size);
    if (encode) {
      on_values(problem, tile, values);
      on_codes(problem, tile, whole ? codes : padded);
      std::memcpy(scales, tile.scales, tile.block_count() * sizeof(float));
      if (whole) continue;
      padded[bytes - 1] &= 0xff >> (8 * bytes - tile.size * problem.format.bits);
      std::memcpy(codes, padded, bytes);
    } else {
      if (!whole) std::memcpy(padded, codes, bytes);
      for (int block = 0; block < tile.block_count(); ++block) {
        // Stored scales are the only source of NaNs that bfloat16_bits could not take.
        tile.scales[block] = scales[block] == scales[block] ? scales[block] : __builtin_nanf("");
      }
      on_codes(problem, tile, whole ? codes : padded);
      on_values(problem, tile, values);
    }
  }
  return true;
}
