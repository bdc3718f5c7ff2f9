// For any little-endian processor: vectors that the compiler maps to whatever there is.
#include "kernels.h"

namespace zpp {
namespace {

constexpr int kLanes = 4;
#include "lanes.h"

using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

ZPP_INLINE I round_to_int(F x) {
  // From 2^23 on, every float is an integer. Below, adding 2^23 rounds to one.
  const I sign = as_int(x) & INT32_MIN;
  const F large = as_float(sign | as_int(splat(0x1p23f)));
  return __builtin_convertvector(as_float(as_int(x) ^ sign) < 0x1p23f ? x + large - large : x, I);
}

ZPP_INLINE F square_root(F x) {
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
}

ZPP_INLINE W to_words(I a, I b) {
  const Halves both[] = {__builtin_convertvector(a, Halves), __builtin_convertvector(b, Halves)};
  return read<W>(both);
}

// The lanes of the result add up to the sum of the products.
ZPP_INLINE I dot(W a, W b) {
  const I x = reinterpret_cast<I>(a), y = reinterpret_cast<I>(b);
  const auto low = [](I pair) { return as_signed(as_unsigned(pair) << 16) >> 16; };
  return low(x) * low(y) + (x >> 16) * (y >> 16);
}

// Only ever a product with a power of two, which is exact.
ZPP_INLINE F multiply_add(F a, F b, F c) { return a * b + c; }

template <int Stride>
ZPP_INLINE F swap(F x) {
  return F{x[Stride], x[1 ^ Stride], x[2 ^ Stride], x[3 ^ Stride]};
}

template <int Size>
ZPP_INLINE F lookup(const float* table, I index) {
  return F{table[index[0]], table[index[1]], table[index[2]], table[index[3]]};
}

ZPP_INLINE F load(const Bfloat16* source) {
  return as_float(as_signed(__builtin_convertvector(read<Halves>(source), U) << 16));
}

ZPP_INLINE F load(const Float16* source) {
  const U half = __builtin_convertvector(read<Halves>(source), U);
  const I magnitude = as_signed(half & 0x7fffu);
  const I normal = (magnitude << 13) + (magnitude < 0x7c00 ? splat(112 << 23) : splat(224 << 23));
  const I bits = magnitude < 0x400 ? as_int(to_float(magnitude) * 0x1p-24f) : normal;
  return as_float(bits | as_signed((half & 0x8000u) << 16));
}

ZPP_INLINE U float16_bits(F x) {
  const U bits = as_unsigned(as_int(x)), magnitude = bits & 0x7fffffffu;
  const U normal = (magnitude - (112u << 23) + 0xfffu + ((magnitude >> 13) & 1u)) >> 13;
  // The last bit of 0.5 is worth fp16's smallest subnormal.
  const U subnormal = as_unsigned(as_int(as_float(as_signed(magnitude)) + 0.5f)) - (126u << 23);
  const U too_large = 0x7c00u | (as_unsigned(x != x) & 0x200u);
  const U finite = magnitude < (113u << 23) ? subnormal : normal;
  return (magnitude < (143u << 23) ? finite : too_large) | ((bits >> 16) & 0x8000u);
}

ZPP_INLINE void store(Bfloat16* target, const Group& group) {
  for (int i = 0; i < kVectors; ++i) {
    write(target + i * kLanes, __builtin_convertvector(bfloat16_bits(group[i]), Halves));
  }
}

ZPP_INLINE void store(Float16* target, const Group& group) {
  for (int i = 0; i < kVectors; ++i) {
    write(target + i * kLanes, __builtin_convertvector(float16_bits(group[i]), Halves));
  }
}

template <int Bits>
ZPP_INLINE void pack(uint8_t* target, const Words& codes) {
  uint32_t words[Bits + 1] = {};
  ZPP_UNROLL for (int i = 0; i < kVectors / 2; ++i) {
    ZPP_UNROLL for (int lane = 0; lane < 2 * kLanes; ++lane) {
      const int bit = (2 * i * kLanes + lane) * Bits;
      const uint64_t shifted = static_cast<uint64_t>(codes[i][lane]) << bit % 32;
      words[bit / 32] |= static_cast<uint32_t>(shifted);
      if (bit % 32 + Bits > 32) words[bit / 32 + 1] |= shifted >> 32;
    }
  }
  std::memcpy(target, words, 4 * Bits);
}

template <int Bits>
ZPP_INLINE I unpack(const uint8_t* group, int vector) {
  U codes{};
  ZPP_UNROLL for (int lane = 0; lane < kLanes; ++lane) {
    const int bit = (vector * kLanes + lane) * Bits;
    const uint32_t bytes = bit % 8 + Bits > 8 ? read<uint16_t>(group + bit / 8) : group[bit / 8];
    codes[lane] = bytes << (32 - Bits - bit % 8);
  }
  return as_signed(codes);
}

#include "tiles.h"

}  // namespace

bool run_portable(const Problem& problem, int64_t first, int64_t last) {
  return run_tiles(problem, first, last);
}

}  // namespace zpp
