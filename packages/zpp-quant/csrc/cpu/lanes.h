// Vectors of kLanes lanes, and what the compiler does well with them on any processor.
// See Note [Lanes].

using F = float __attribute__((vector_size(4 * kLanes)));
using I = int32_t __attribute__((vector_size(4 * kLanes)));
using U = uint32_t __attribute__((vector_size(4 * kLanes)));
using W = int16_t __attribute__((vector_size(4 * kLanes)));

constexpr int kVectors = kGroupSize / kLanes;
using Group = F[kVectors];
// A group as 16-bit words, in whatever order suits both to_words and pack.
using Words = W[kVectors / 2];

struct Bfloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

ZPP_INLINE F as_float(I x) { return reinterpret_cast<F>(x); }
ZPP_INLINE I as_int(F x) { return reinterpret_cast<I>(x); }
ZPP_INLINE U as_unsigned(I x) { return reinterpret_cast<U>(x); }
ZPP_INLINE I as_signed(U x) { return reinterpret_cast<I>(x); }
ZPP_INLINE F to_float(I x) { return __builtin_convertvector(x, F); }
ZPP_INLINE I truncate(F x) { return __builtin_convertvector(x, I); }
ZPP_INLINE I splat(int32_t x) { return I{} + x; }
ZPP_INLINE F splat(float x) { return x - F{}; }
ZPP_INLINE W splat_word(int32_t x) { return W{} + static_cast<int16_t>(x); }
ZPP_INLINE I one_if(I mask) { return -mask; }
ZPP_INLINE W one_if(W mask) { return -mask; }

template <typename Vector>
ZPP_INLINE Vector read(const void* source) {
  Vector x;
  std::memcpy(&x, source, sizeof x);
  return x;
}

template <typename Vector>
ZPP_INLINE void write(void* target, Vector x) {
  std::memcpy(target, &x, sizeof x);
}

// The position in its group of each lane of a group's vector.
ZPP_INLINE I positions(int vector) {
  constexpr int32_t kFirst[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return read<I>(kFirst) + vector * kLanes;
}

ZPP_INLINE F load(const float* source) { return read<F>(source); }

ZPP_INLINE void store(float* target, const Group& group) {
  ZPP_UNROLL for (int i = 0; i < kVectors; ++i) write(target + i * kLanes, group[i]);
}

// The nearest bf16, ties to even, in the low half of each lane. A NaN must have no bits in its own
// low half, or rounding could carry it into a number.
ZPP_INLINE U bfloat16_bits(F x) {
  const U bits = as_unsigned(as_int(x));
  return (bits + 0x7fffu + ((bits >> 16) & 1u)) >> 16;
}
