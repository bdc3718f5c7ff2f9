// The gains of rows and columns, for every back end. _reference_gains.py defines the arithmetic.
#pragma once

#include "problem.h"

namespace zpp {

constexpr int kStripeRows = 32;
constexpr int32_t kUnitColumn = 160;  // The code of a column whose gain is 1.
constexpr int32_t kColumnBias = 127 * 4 - kUnitColumn, kRowBias = 94;

template <typename To, typename From>
inline To bit_cast(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// The bits of |x|, with infinity for a NaN.
inline int32_t size_bits(float x) {
  const int32_t bits = bit_cast<int32_t>(x) & INT32_MAX;
  return bits < 0x7f800000 ? bits : 0x7f800000;
}

inline uint8_t nonzero_code(int32_t code) { return code < 1 ? 1 : code > 255 ? 255 : code; }

inline float row_gain(int32_t code) { return bit_cast<float>(code ? (code + kRowBias) << 22 : 0); }

inline float column_gain(int32_t code) {
  return bit_cast<float>(code ? (code + kColumnBias) << 21 : 0);
}

// A positive logarithm of a size over its column's gain.
inline int32_t nonzero_loudness(int32_t size, int32_t column_code) {
  return (size >> 21) + 256 - column_code;
}

inline int32_t loudness(int32_t size, int32_t column_code) {
  return size ? nonzero_loudness(size, column_code) : 0;
}

inline uint8_t row_code(int32_t loudest) {
  return loudest ? nonzero_code(((loudest - 256 + kUnitColumn) >> 1) - kRowBias) : 0;
}

inline uint8_t column_code(float sum, int32_t nonzeros) {
  const float mean = sum / static_cast<float>(nonzeros < 1 ? 1 : nonzeros);
  return nonzeros ? nonzero_code((bit_cast<int32_t>(mean) >> 21) - kColumnBias) : 0;
}

// The rows [first, end), whose codes say how much each counts in the means of the columns.
struct Stripe {
  int64_t end;
  int32_t least_code;

  Stripe(const uint8_t* rows, int64_t first, int64_t count)
      : end(first + kStripeRows < count ? first + kStripeRows : count) {
    int32_t sum = 0, nonzeros = 0;
    for (int64_t at = first; at < end; ++at) sum += rows[at], nonzeros += rows[at] != 0;
    least_code = sum / (nonzeros < 1 ? 1 : nonzeros) - 2;
  }
  float weight(int32_t code) const {
    return 1.0f / row_gain(code < least_code ? least_code : code);
  }
};

inline int64_t row_count(const Piece& piece) {
  return (piece.first_column + piece.size + piece.columns - 1) / piece.columns;
}

// The columns [begin, end) that a piece has of a row. Column c is value `origin + c`.
struct Row {
  int64_t origin, begin, end;

  Row(const Piece& piece, int64_t row) {
    const int64_t before = row * piece.columns - piece.first_column;
    origin = piece.start + before;
    begin = before < 0 ? -before : 0;
    end = piece.size - before < piece.columns ? piece.size - before : piece.columns;
  }
};

// The last piece whose `Field` is at most `index`, or else the first.
template <int64_t Piece::* Field>
inline const Piece* piece_at(const Problem& problem, int64_t index) {
  int64_t low = 0;
  for (int64_t high = problem.piece_count; high - low > 1;) {
    const int64_t middle = (low + high) / 2;
    (problem.pieces[middle].*Field <= index ? low : high) = middle;
  }
  return problem.pieces + low;
}

// Balanced values have bf16 scales, and a block of zeros has the scale 0.
inline void store_scale(const Problem& problem, int64_t block, float scale) {
  if (!is_balanced(problem)) {
    static_cast<float*>(problem.scales)[block] = scale;
    return;
  }
  const uint32_t bits = bit_cast<uint32_t>(scale);
  static_cast<uint16_t*>(problem.scales)[block] = bits > 0x00800000u ? (bits + 0x8000u) >> 16 : 0;
}

inline float load_scale(const Problem& problem, int64_t block) {
  if (!is_balanced(problem)) return static_cast<const float*>(problem.scales)[block];
  return bit_cast<float>(uint32_t{static_cast<const uint16_t*>(problem.scales)[block]} << 16);
}

}  // namespace zpp
