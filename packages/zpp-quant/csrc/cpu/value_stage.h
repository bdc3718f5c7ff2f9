// Between values in memory and the fp32 of a tile: the dtype, the gains and the rotation.

// The steps of a rotation depend on one another, so a processor waits unless it has about eight
// vectors to work on in turn. This many groups are rotated side by side.
constexpr int kSideBySide = kVectors < 8 ? 2 : 1;

// The steps of a Hadamard transform between elements that are from `Stride` to `End` / 2 apart.
template <int Stride = 1, int End = kGroupSize, int Count>
ZPP_INLINE void hadamard(F (&x)[Count]) {
  if constexpr (Stride < kLanes) {
    const F sides = (positions(0) & Stride) == 0 ? splat(1.0f) : splat(-1.0f);
    ZPP_UNROLL for (F& each : x) each = multiply_add(each, sides, swap<Stride>(each));
  } else {
    ZPP_UNROLL for (int i = 0; i < Count; ++i) {
      if (i & Stride / kLanes) continue;
      const F low = x[i], high = x[i + Stride / kLanes];
      x[i] = low + high;
      x[i + Stride / kLanes] = low - high;
    }
  }
  if constexpr (2 * Stride < End) hadamard<2 * Stride, End>(x);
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

// Groups [g, end) of a tile, from the values at `source`, `Count` groups at a time.
template <typename T, bool Rotate, int Count = Rotate ? kSideBySide : 1>
void widen(Tile& __restrict tile, int g, int end, const T* source, bool has_gains) {
  constexpr int kSize = Count * kVectors;
  for (; g + Count <= end; g += Count, source += Count * kGroupSize) {
    ZPP_UNROLL for (int k = 0; k < Count; ++k) tile.prefetch(kFirstStage, g + k);
    F x[kSize];
    ZPP_UNROLL for (int i = 0; i < kSize; ++i) x[i] = load(source + i * kLanes);
    if (has_gains) {
      const float* gains = tile.gains + g * kGroupSize;
      ZPP_UNROLL for (int i = 0; i < kSize; ++i) x[i] = over_gain(x[i], load(gains + i * kLanes));
    }
    if constexpr (Rotate) {
      ZPP_UNROLL for (int i = 0; i < kSize; ++i) {
        x[i] *= signs<kGroupSize>(tile.signs[g + i / kVectors], i % kVectors);
      }
      hadamard(x);
    }
    ZPP_UNROLL for (int i = 0; i < kSize; ++i) tile.groups[g + i / kVectors][i % kVectors] = x[i];
  }
  if constexpr (Count > 1) widen<T, Rotate, 1>(tile, g, end, source, has_gains);
}

template <typename T, bool Rotate, bool Add, int Count = Rotate ? kSideBySide : 1>
void narrow(const Tile& __restrict tile, int g, int end, T* target, bool has_gains) {
  constexpr int kSize = Count * kVectors;
  const int block_shift = tile.block_shift;
  for (; g + Count <= end; g += Count) {
    ZPP_UNROLL for (int k = 0; k < Count; ++k) tile.prefetch(kSecondStage, g + k);
    F x[kSize];
    ZPP_UNROLL for (int i = 0; i < kSize; ++i) x[i] = tile.groups[g + i / kVectors][i % kVectors];
    if constexpr (Rotate) hadamard(x);
    ZPP_UNROLL for (int k = 0; k < Count; ++k, target += kGroupSize) {
      const F scale = splat(tile.scales[(g + k) >> block_shift]);
      Group group;
      ZPP_UNROLL for (int i = 0; i < kVectors; ++i) {
        group[i] = x[k * kVectors + i] * (Rotate ? scale * signs<1>(tile.signs[g + k], i) : scale);
      }
      if (has_gains) {
        const float* gains = tile.gains + (g + k) * kGroupSize;
        ZPP_UNROLL for (int i = 0; i < kVectors; ++i) group[i] *= load(gains + i * kLanes);
      }
      if constexpr (Add) {
        ZPP_UNROLL for (int i = 0; i < kVectors; ++i) group[i] += load(target + i * kLanes);
      }
      store(target, group);
    }
  }
  if constexpr (Count > 1) narrow<T, Rotate, Add, 1>(tile, g, end, target, has_gains);
}

// The rest of a rotation of `Count` groups. The encoder also divides by that.
template <int Count, bool Encode>
void mix_groups(Tile& tile) {
  for (int g = 0, end = tile.group_count(); g < end; g += Count) {
    ZPP_UNROLL for (int i = 0; i < kVectors; ++i) {
      F x[Count];
      ZPP_UNROLL for (int k = 0; k < Count; ++k) x[k] = tile.groups[g + k][i];
      hadamard<kLanes, Count * kLanes>(x);
      ZPP_UNROLL for (int k = 0; k < Count; ++k) {
        tile.groups[g + k][i] = Encode ? x[k] * (1.0f / Count) : x[k];
      }
    }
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
    ZPP_UNROLL for (int i = 0; i < kVectors; ++i) {
      tile.groups[g][i] = Encode ? group[i] : group[i] * signs<1>(word, i);
    }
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
