// How a thread's share of values and codes moves between memory and registers.
//
// A full share at an aligned address takes the widest loads and stores that fit it. The end of a
// row, or a row that starts at an odd address, goes element by element. In a plain problem all
// shares are full and aligned. See Note [Plain].

// Size elements that can move in pieces of up to 16 bytes.
template <typename T, int Size, bool Plain>
struct Run {
  static constexpr int kBytes = sizeof(T) * Size;
  static constexpr int kAlignment = (kBytes & -kBytes) < 16 ? kBytes & -kBytes : 16;
  alignas(kAlignment) T items[Size];

  ZPP_INLINE static bool is_wide(const void* address, int count) {
    return Plain || (count == Size && reinterpret_cast<uintptr_t>(address) % kAlignment == 0);
  }
  ZPP_INLINE static Run load(const T* source, int count) {
    if (is_wide(source, count)) return *reinterpret_cast<const Run*>(source);
    Run run;
#pragma unroll
    for (int i = 0; i < Size; ++i) run.items[i] = i < count ? source[i] : T{};
    return run;
  }
  ZPP_INLINE void store(T* target, int count) const {
    if (is_wide(target, count)) {
      *reinterpret_cast<Run*>(target) = *this;
      return;
    }
#pragma unroll
    for (int i = 0; i < Size; ++i) {
      if (i < count) target[i] = items[i];
    }
  }
};

template <bool Plain, int Share>
ZPP_INLINE void load_values(const Problem& problem, int64_t index, int count, F (&x)[Share]) {
  if (problem.dtype == Dtype::kFloat32) {
    const auto run =
        Run<F, Share, Plain>::load(static_cast<const F*>(problem.values) + index, count);
#pragma unroll
    for (int i = 0; i < Share; ++i) x[i] = run.items[i];
    return;
  }
  const auto* source = static_cast<const uint16_t*>(problem.values) + index;
  const auto run = Run<uint16_t, Share, Plain>::load(source, count);
  if (problem.dtype == Dtype::kBfloat16) {
#pragma unroll
    for (int i = 0; i < Share; ++i) x[i] = as_float(shift_left(run.items[i], 16));
  } else {
#pragma unroll
    for (int i = 0; i < Share; ++i) x[i] = from_fp16(run.items[i]);
  }
}

template <bool Plain, int Share>
ZPP_INLINE void store_values(const Problem& problem, int64_t index, int count,
                             const F (&x)[Share]) {
  if (problem.dtype == Dtype::kFloat32) {
    Run<F, Share, Plain> run;
#pragma unroll
    for (int i = 0; i < Share; ++i) run.items[i] = x[i];
    run.store(static_cast<F*>(problem.values) + index, count);
    return;
  }
  U pairs[Share / 2];
  if (problem.dtype == Dtype::kBfloat16) {
#pragma unroll
    for (int i = 0; i < Share; i += 2) pairs[i / 2] = to_bf16_pair(x[i], x[i + 1]);
  } else {
#pragma unroll
    for (int i = 0; i < Share; i += 2) pairs[i / 2] = to_fp16_pair(x[i], x[i + 1]);
  }
  Run<uint16_t, Share, Plain> run;
#pragma unroll
  for (int i = 0; i < Share; ++i) run.items[i] = pairs[i / 2] >> i % 2 * 16;
  run.store(static_cast<uint16_t*>(problem.values) + index, count);
}

template <bool Plain, int Bits, int Share>
ZPP_INLINE void load_codes(const uint8_t* source, int count, I (&codes)[Share]) {
  const auto run = Run<uint8_t, Share * Bits / 8, Plain>::load(source, (count * Bits + 7) / 8);
#pragma unroll
  for (int i = 0; i < Share; ++i) {
    const int first = i * Bits / 8, last = (i * Bits + Bits - 1) / 8;
    const I bytes = run.items[first] | (last > first ? run.items[last] << 8 : 0);
    codes[i] = shift_left(bytes, 32 - Bits - i * Bits % 8);
  }
}

// Bits past the last code are zero.
template <bool Plain, int Bits, int Share>
ZPP_INLINE void store_codes(uint8_t* target, int count, const I (&codes)[Share]) {
  Run<uint8_t, Share * Bits / 8, Plain> run = {};
#pragma unroll
  for (int i = 0; i < Share; ++i) {
    const int first = i * Bits / 8, last = (i * Bits + Bits - 1) / 8;
    const I bytes = (i < count ? codes[i] : 0) << i * Bits % 8;
    run.items[first] |= bytes;
    if (last > first) run.items[last] |= bytes >> 8;
  }
  run.store(target, (count * Bits + 7) / 8);
}
