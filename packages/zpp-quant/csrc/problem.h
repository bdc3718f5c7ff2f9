// One call to a kernel, as _native.py lays it out. The arithmetic is defined by _reference.py.
#pragma once

#ifdef __CUDACC_RTC__  // NVRTC has no standard headers. These are the types of 64-bit Linux.
using uint8_t = unsigned char;
using int16_t = short;
using uint16_t = unsigned short;
using int32_t = int;
using uint32_t = unsigned;
using int64_t = long;
using uint64_t = unsigned long;
using uintptr_t = unsigned long;
#define INT32_MAX 0x7fffffff
#define INT32_MIN (-INT32_MAX - 1)
static_assert(sizeof(int64_t) == 8);
#else
#include <cstdint>
#include <cstring>
static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "codes are packed as little-endian words");
#endif

namespace zpp {

constexpr int kGroupSize = 32;
constexpr int kMaxBlockSize = 4096;
constexpr int kMaxBits = 12;

enum class Action : int32_t { kEncode, kDecode, kAdd, kMeasure };
enum class Dtype : int32_t { kFloat32, kBfloat16, kFloat16 };
enum class Family : int32_t { kInteger, kFloat, kTable, kGaussian };

struct Format {
  Family family;
  int32_t bits;
  int32_t top_code;
  int32_t mantissa_bits;
  float smallest_normal;
  float top;  // What a block's largest magnitude is scaled to.
  float levels[16];
  // Of a Gaussian, their squares. Of a table, the tree of a binary search: a gap, the middle one,
  // the two in the middle of its halves, and so on.
  float thresholds[16];
};

// A part of one matrix among balanced values, as _pieces.py describes it.
struct Piece {
  int64_t start, size, columns, first_column, first_gain, column_gains;
};

// Contiguous matrices of `rows` rows, none of them empty. Values that have pieces are balanced:
// each row is whole blocks with those pieces, and has `gain_count` gains. Only one row can be
// measured.
struct Problem {
  void* values;
  uint8_t* codes;
  void* scales;
  const Piece* pieces;
  uint8_t* gains;
  int64_t piece_count;
  int64_t gain_count;
  int64_t rows;
  int64_t columns;
  uint64_t sign_key;
  uint64_t noise_key;
  Action action;
  Dtype dtype;
  int32_t block_shift;  // The block size is 1 << block_shift.
  int16_t rotate;
  int16_t stochastic;
  Format format;
};

inline bool is_balanced(const Problem& problem) { return problem.piece_count != 0; }

// Whether decoding takes the encoder's noise out again.
inline bool is_shifted(const Problem& problem) {
  return is_balanced(problem) && problem.stochastic;
}

// How many groups a rotation mixes.
inline int rotated_groups(const Problem& problem) {
  if (!is_balanced(problem) || !problem.rotate) return 1;
  return problem.block_shift < 7 ? 1 << (problem.block_shift - 5) : 4;
}

inline bool rotates_twice(const Problem& problem) {
  return is_balanced(problem) && problem.format.family == Family::kGaussian;
}

inline int64_t ceil_shift(int64_t count, int shift) {
  return (count + (int64_t{1} << shift) - 1) >> shift;
}

inline int64_t code_bytes(const Problem& problem, int64_t columns) {
  return ceil_shift(columns * problem.format.bits, 3);
}

inline int64_t blocks_per_row(const Problem& problem) {
  return ceil_shift(problem.columns, problem.block_shift);
}

inline int value_bytes(const Problem& problem) { return problem.dtype == Dtype::kFloat32 ? 4 : 2; }

// The position of the group at `column` among the groups of all rows.
inline int64_t group_index(const Problem& problem, int64_t row, int64_t column) {
  return row * ceil_shift(problem.columns, 5) + column / kGroupSize;
}

}  // namespace zpp
