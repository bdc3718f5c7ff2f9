// Between values in memory and the fp32 of a tile: the dtype, the gains and the rotation.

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
void widen(Tile& tile, int begin, int end, const T* source, bool has_gains) {
  for (int g = begin; g < end; ++g, source += kGroupSize) {
    Group group;
    ZPP_UNROLL for (int i = 0; i < kVectors; ++i) {
      group[i] = load(source + i * kLanes);
      if (has_gains) group[i] = over_gain(group[i], load(tile.gains + g * kGroupSize + i * kLanes));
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
void narrow(const Tile& tile, int begin, int end, T* target, bool has_gains) {
  const int block_shift = tile.block_shift;
  for (int g = begin; g < end; ++g, target += kGroupSize) {
    Group group;
    ZPP_UNROLL for (int i = 0; i < kVectors; ++i) group[i] = tile.groups[g][i];
    if constexpr (Rotate) hadamard(group);
    const F scale = splat(tile.scales[g >> block_shift]);
    ZPP_UNROLL for (int i = 0; i < kVectors; ++i) {
      group[i] *= Rotate ? scale * signs<1>(tile.signs[g], i) : scale;
      if (has_gains) group[i] *= load(tile.gains + g * kGroupSize + i * kLanes);
      if constexpr (Add) group[i] += load(target + i * kLanes);
    }
    store(target, group);
  }
}

// The rest of a rotation of `Count` groups. The encoder also divides by that, and finds the peaks.
template <int Count, bool Encode>
void mix_groups(Tile& tile) {
  for (int g = 0, end = tile.group_count(); g < end; g += Count) {
    I peak = I{};
    ZPP_UNROLL for (int i = 0; i < kVectors; ++i) {
      F x[Count];
      ZPP_UNROLL for (int k = 0; k < Count; ++k) x[k] = tile.groups[g + k][i];
      ZPP_UNROLL for (int stride = 1; stride < Count; stride *= 2) {
        ZPP_UNROLL for (int k = 0; k < Count; ++k) {
          if (k & stride) continue;
          const F low = x[k], high = x[k + stride];
          x[k] = low + high;
          x[k + stride] = low - high;
        }
      }
      ZPP_UNROLL for (int k = 0; k < Count; ++k) {
        if constexpr (Encode) peak = greater(peak, magnitude_bits(x[k] *= 1.0f / Count));
        tile.groups[g + k][i] = x[k];
      }
    }
    for (int k = 0; Encode && k < Count; ++k) tile.peaks[g + k] = peak;
  }
}

template <bool Encode>
void mix_groups(const Problem& problem, Tile& tile) {
  if (rotated_groups(problem) == 2) mix_groups<2, Encode>(tile);
  if (rotated_groups(problem) == 4) mix_groups<4, Encode>(tile);
}

template <bool Encode>
void rotate_again(const Problem& problem, Tile& tile) {
  if constexpr (!Encode) mix_groups<false>(problem, tile);
  for (int g = 0, end = tile.group_count(); g < end; ++g) {
    const uint32_t word = next_signs(tile.signs[g]);
    Group group;
    ZPP_UNROLL for (int i = 0; i < kVectors; ++i) {
      group[i] = Encode ? tile.groups[g][i] * signs<kGroupSize>(word, i) : tile.groups[g][i];
    }
    hadamard(group);
    I peak = I{};
    ZPP_UNROLL for (int i = 0; i < kVectors; ++i) {
      peak = greater(peak, magnitude_bits(group[i]));
      tile.groups[g][i] = Encode ? group[i] : group[i] * signs<1>(word, i);
    }
    if constexpr (Encode) tile.peaks[g] = peak;
  }
  if constexpr (Encode) mix_groups<true>(problem, tile);
}

template <typename T>
void read_values(const Problem& problem, Tile& tile, void* values) {
  const T* source = static_cast<const T*>(values);
  const int whole = tile.size / kGroupSize, rest = tile.size % kGroupSize;
  (problem.rotate ? widen<T, true> : widen<T, false>)(tile, 0, whole, source, is_balanced(problem));
  mix_groups<true>(problem, tile);
  if (rotates_twice(problem)) rotate_again<true>(problem, tile);
  if (rest == 0) return;
  T padded[kGroupSize] = {};
  std::memcpy(padded, source + whole * kGroupSize, rest * sizeof(T));
  float tail[kGroupSize];
  const float gain = problem.rotate ? kTailGain : 1.0f;
  for (int i = 0; i < kGroupSize; i += kLanes) write(tail + i, load(padded + i) * gain);
  widen<float, false>(tile, whole, whole + 1, tail, false);
}

template <typename T, bool Add>
void write_values(const Problem& problem, Tile& tile, void* values) {
  T* target = static_cast<T*>(values);
  if (rotates_twice(problem)) rotate_again<false>(problem, tile);
  mix_groups<false>(problem, tile);
  const int whole = tile.size / kGroupSize, rest = tile.size % kGroupSize;
  (problem.rotate ? narrow<T, true, Add> : narrow<T, false, Add>)(tile, 0, whole, target,
                                                                  is_balanced(problem));
  if (rest == 0) return;
  T padded[kGroupSize] = {};
  if constexpr (Add) std::memcpy(padded, target + whole * kGroupSize, rest * sizeof(T));
  for (F& x : tile.groups[whole]) x *= problem.rotate ? kInverseTailGain : 1.0f;
  narrow<T, false, Add>(tile, whole, whole + 1, padded, false);
  std::memcpy(target + whole * kGroupSize, padded, rest * sizeof(T));
}
