// Plain C++ for any processor, and for the last block of a row when it is not full.
#include <cmath>

#include "kernels.h"

namespace zpp {
namespace {

float load(const Span& span, int64_t column) {
  if (span.dtype == Dtype::kFloat32) return static_cast<const float*>(span.values)[column];
  return bit_cast<float>(uint32_t{static_cast<const uint16_t*>(span.values)[column]} << 16);
}

void store(const Span& span, int64_t column, float value) {
  if (span.dtype == Dtype::kFloat32) {
    static_cast<float*>(span.values)[column] = value;
    return;
  }
  const auto bits = bit_cast<uint32_t>(value);
  const uint32_t nearest_even = (bits + 0x7fffu + ((bits >> 16) & 1)) >> 16;
  static_cast<uint16_t*>(span.values)[column] = std::isnan(value) ? 0x7fc0u : nearest_even;
}

void flip_signs(float* group, uint32_t word) {
  for (int i = 0; i < kGroupSize; ++i) {
    group[i] = bit_cast<float>(bit_cast<uint32_t>(group[i]) ^ ((word >> i) << 31));
  }
}

void hadamard(float* group) {
  for (int stride = 1; stride < kGroupSize; stride *= 2) {
    for (int base = 0; base < kGroupSize; base += 2 * stride) {
      for (int i = base; i < base + stride; ++i) {
        const float low = group[i], high = group[i + stride];
        group[i] = low + high;
        group[i + stride] = low - high;
      }
    }
  }
}

void rotate(float* block, int size, uint64_t key, int64_t column) {
  int i = 0;
  for (; i + kGroupSize <= size; i += kGroupSize) {
    for (int j = i; j < i + kGroupSize; ++j) block[j] *= kGroupGain;
    flip_signs(block + i, sign_word(key, column + i));
    hadamard(block + i);
  }
  for (; i < size; ++i) block[i] *= kTailGain;
}

void unrotate(float* block, int size, uint64_t key, int64_t column) {
  int i = 0;
  for (; i + kGroupSize <= size; i += kGroupSize) {
    hadamard(block + i);
    flip_signs(block + i, sign_word(key, column + i));
  }
  for (; i < size; ++i) block[i] /= kTailGain;
}

// Adding 1.5 * 2^23 rounds to the nearest even integer and leaves it in the low bits.
uint8_t nearest_code(float value) { return bit_cast<uint32_t>(value + 0x1.8p23f) & 0xffu; }

void encode(const Scheme& scheme, const Span& span) {
  float block[kMaxBlockSize];
  for (int64_t column = span.begin; column < span.end; column += scheme.block_size) {
    const int size = static_cast<int>(std::min<int64_t>(scheme.block_size, span.end - column));
    for (int i = 0; i < size; ++i) block[i] = load(span, column + i);
    if (scheme.rotate) rotate(block, size, scheme.key, column);

    uint32_t peak = 0;
    for (int i = 0; i < size; ++i) peak = std::max(peak, bit_cast<uint32_t>(block[i]) & ~kSignBit);
    const float scale = block_scale(peak, scheme.bits);
    span.scales[column / scheme.block_size] = scale;

    uint8_t* codes = span.codes + column * scheme.bits / 8;
    const float inverse = 1.0f / scale;
    if (std::isnan(scale)) {
      std::memset(codes, 0, (size * scheme.bits + 7) / 8);
    } else if (scheme.bits == 8) {
      for (int i = 0; i < size; ++i) codes[i] = nearest_code(block[i] * inverse);
    } else {
      for (int i = 0; i < size; i += 2) {
        const uint8_t high = i + 1 < size ? nearest_code(block[i + 1] * inverse) : 0;
        codes[i / 2] = (nearest_code(block[i] * inverse) & 0xf) | (high << 4);
      }
    }
  }
}

void decode(const Scheme& scheme, const Span& span, bool accumulate) {
  float block[kMaxBlockSize];
  for (int64_t column = span.begin; column < span.end; column += scheme.block_size) {
    const int size = static_cast<int>(std::min<int64_t>(scheme.block_size, span.end - column));
    const uint8_t* codes = span.codes + column * scheme.bits / 8;
    if (scheme.bits == 8) {
      for (int i = 0; i < size; ++i) block[i] = static_cast<int8_t>(codes[i]);
    } else {
      for (int i = 0; i < size; ++i) block[i] = (((codes[i / 2] >> (i % 2 * 4)) & 0xf) ^ 8) - 8;
    }
    if (scheme.rotate) unrotate(block, size, scheme.key, column);

    const float scale = span.scales[column / scheme.block_size];
    for (int i = 0; i < size; ++i) {
      const float value = block[i] * scale;
      store(span, column + i, accumulate ? load(span, column + i) + value : value);
    }
  }
}

}  // namespace

const Kernels kPortable = {encode, decode};

}  // namespace zpp
