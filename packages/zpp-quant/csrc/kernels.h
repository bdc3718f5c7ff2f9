// What every instruction set implements. The arithmetic is defined by _reference.py.
#pragma once

#include <algorithm>
#include <cfloat>
#include <cstdint>
#include <cstring>
#include <limits>

#if defined(__x86_64__)
#define ZPP_HAS_AVX2 1
#endif

namespace zpp {

constexpr int kGroupSize = 32;
constexpr int kMaxBlockSize = 4096;
constexpr float kGroupGain = 1.0f / 32;
constexpr float kTailGain = 1.0f / 8;
constexpr uint32_t kSignBit = 0x80000000u;
constexpr uint32_t kInfinityBits = 0x7f800000u;

enum class Dtype { kFloat32, kBfloat16 };

struct Scheme {
  int bits;
  int block_size;
  bool rotate;
  uint64_t key;
};

// Columns [begin, end) of one row. The pointers are to column 0, and `begin` starts a block.
struct Span {
  void* values;
  Dtype dtype;
  uint8_t* codes;
  float* scales;
  int64_t begin;
  int64_t end;
};

struct Kernels {
  void (*encode)(const Scheme&, const Span&);
  void (*decode)(const Scheme&, const Span&, bool accumulate);
};

extern const Kernels kPortable;
#ifdef ZPP_HAS_AVX2
extern const Kernels kAvx2;  // Whole blocks only.
#endif

template <typename To, typename From>
inline To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

inline uint32_t scramble(uint32_t x) {
  x = (x ^ (x >> 16)) * 0x85ebca6bu;
  x = (x ^ (x >> 13)) * 0xc2b2ae35u;
  return x ^ (x >> 16);
}

// Bit i says whether element i of the group that starts at `column` is negated.
inline uint32_t sign_word(uint64_t key, int64_t column) {
  const auto counter = static_cast<uint32_t>(column / kGroupSize);
  return scramble(scramble(counter ^ static_cast<uint32_t>(key)) ^
                  static_cast<uint32_t>(key >> 32));
}

// `peak` is the largest magnitude as a bit pattern, an order in which NaN is above infinity.
inline float block_scale(uint32_t peak, int bits) {
  if (peak >= kInfinityBits) return std::numeric_limits<float>::quiet_NaN();
  const auto top_code = static_cast<float>((1 << (bits - 1)) - 1);
  constexpr float kLargestPeak = 0x1.fffff0p127f;
  return std::max(std::min(bit_cast<float>(peak), kLargestPeak) / top_code, FLT_MIN);
}

}  // namespace zpp
