// AVX2, one group of 32 elements in four registers at a time.
#include "kernels.h"

#ifdef ZPP_HAS_AVX2
#include <immintrin.h>

// Marking functions, not the file, keeps AVX2 out of the inline functions that other files share.
#define ZPP_AVX2 __attribute__((target("avx2")))
#define ZPP_INLINE inline __attribute__((target("avx2"), always_inline))

namespace zpp {
namespace {

using Group = __m256[4];

ZPP_INLINE __m256 load(const float* source) { return _mm256_loadu_ps(source); }

ZPP_INLINE __m256 load(const uint16_t* source) {
  const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(source));
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16));
}

ZPP_INLINE void store(float* target, const Group& group) {
  for (int i = 0; i < 4; ++i) _mm256_storeu_ps(target + 8 * i, group[i]);
}

ZPP_INLINE __m256i to_bfloat16(__m256 value) {
  const __m256i bits = _mm256_castps_si256(value);
  const __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
  const __m256i bias = _mm256_add_epi32(odd, _mm256_set1_epi32(0x7fff));
  const __m256i nearest_even = _mm256_srli_epi32(_mm256_add_epi32(bits, bias), 16);
  const __m256i is_nan = _mm256_castps_si256(_mm256_cmp_ps(value, value, _CMP_UNORD_Q));
  return _mm256_blendv_epi8(nearest_even, _mm256_set1_epi32(0x7fc0), is_nan);
}

ZPP_INLINE void store(uint16_t* target, const Group& group) {
  for (int i = 0; i < 4; i += 2) {
    const __m256i packed = _mm256_packus_epi32(to_bfloat16(group[i]), to_bfloat16(group[i + 1]));
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(target + 8 * i),
                        _mm256_permute4x64_epi64(packed, 0xd8));
  }
}

ZPP_INLINE void flip_signs(Group& group, uint32_t word) {
  const __m256i shifts = _mm256_setr_epi32(31, 30, 29, 28, 27, 26, 25, 24);
  for (int i = 0; i < 4; ++i) {
    const __m256i on_top = _mm256_sllv_epi32(_mm256_set1_epi32(word >> (8 * i)), shifts);
    const __m256 signs = _mm256_and_ps(_mm256_castsi256_ps(on_top), _mm256_set1_ps(-0.0f));
    group[i] = _mm256_xor_ps(group[i], signs);
  }
}

ZPP_INLINE void butterfly(__m256& low, __m256& high) {
  const __m256 sum = _mm256_add_ps(low, high);
  high = _mm256_sub_ps(low, high);
  low = sum;
}

ZPP_INLINE void hadamard(Group& group) {
  constexpr float n = -0.0f;
  for (__m256& x : group) {
    x = _mm256_add_ps(_mm256_permute_ps(x, 0xb1),
                      _mm256_xor_ps(x, _mm256_setr_ps(0, n, 0, n, 0, n, 0, n)));
    x = _mm256_add_ps(_mm256_permute_ps(x, 0x4e),
                      _mm256_xor_ps(x, _mm256_setr_ps(0, 0, n, n, 0, 0, n, n)));
    x = _mm256_add_ps(_mm256_permute2f128_ps(x, x, 1),
                      _mm256_xor_ps(x, _mm256_setr_ps(0, 0, 0, 0, n, n, n, n)));
  }
  butterfly(group[0], group[1]);
  butterfly(group[2], group[3]);
  butterfly(group[0], group[2]);
  butterfly(group[1], group[3]);
}

ZPP_INLINE uint32_t largest_lane(__m256i lanes) {
  __m128i x = _mm_max_epi32(_mm256_castsi256_si128(lanes), _mm256_extracti128_si256(lanes, 1));
  x = _mm_max_epi32(x, _mm_shuffle_epi32(x, 0x4e));
  return _mm_cvtsi128_si32(_mm_max_epi32(x, _mm_shuffle_epi32(x, 0xb1)));
}

ZPP_INLINE void write_codes(uint8_t* codes, int bits, const float* values, __m256 inverse) {
  __m256i words[4];
  for (int i = 0; i < 4; ++i) {
    words[i] = _mm256_cvtps_epi32(_mm256_mul_ps(load(values + 8 * i), inverse));
  }
  const __m256i interleaved = _mm256_packs_epi16(_mm256_packs_epi32(words[0], words[1]),
                                                 _mm256_packs_epi32(words[2], words[3]));
  const __m256i bytes =
      _mm256_permutevar8x32_epi32(interleaved, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
  if (bits == 8) {
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(codes), bytes);
    return;
  }
  const __m256i nibbles = _mm256_and_si256(bytes, _mm256_set1_epi8(0xf));
  const __m256i pairs = _mm256_maddubs_epi16(nibbles, _mm256_set1_epi16(0x1001));
  _mm_storeu_si128(
      reinterpret_cast<__m128i*>(codes),
      _mm_packus_epi16(_mm256_castsi256_si128(pairs), _mm256_extracti128_si256(pairs, 1)));
}

ZPP_INLINE void read_codes(const uint8_t* codes, int bits, Group& group) {
  for (int i = 0; i < 4; ++i) {
    __m256i words;
    if (bits == 8) {
      words =
          _mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(codes + 8 * i)));
    } else {
      int32_t nibbles;
      std::memcpy(&nibbles, codes + 4 * i, sizeof nibbles);
      const __m256i shifts = _mm256_setr_epi32(28, 24, 20, 16, 12, 8, 4, 0);
      words = _mm256_srai_epi32(_mm256_sllv_epi32(_mm256_set1_epi32(nibbles), shifts), 28);
    }
    group[i] = _mm256_cvtepi32_ps(words);
  }
}

template <typename T>
ZPP_AVX2 void encode_as(const Scheme scheme, const Span span) {
  const T* values = static_cast<const T*>(span.values);
  float* scales = span.scales + span.begin / scheme.block_size;
  alignas(32) float block[kMaxBlockSize];
  for (int64_t column = span.begin; column < span.end; column += scheme.block_size) {
    __m256i peaks = _mm256_setzero_si256();
    for (int at = 0; at < scheme.block_size; at += kGroupSize) {
      Group group;
      for (int i = 0; i < 4; ++i) group[i] = load(values + column + at + 8 * i);
      if (scheme.rotate) {
        for (__m256& x : group) x = _mm256_mul_ps(x, _mm256_set1_ps(kGroupGain));
        flip_signs(group, sign_word(scheme.key, column + at));
        hadamard(group);
      }
      for (const __m256& x : group) {
        const __m256 magnitude = _mm256_andnot_ps(_mm256_set1_ps(-0.0f), x);
        peaks = _mm256_max_epi32(peaks, _mm256_castps_si256(magnitude));
      }
      store(block + at, group);
    }
    const uint32_t peak = largest_lane(peaks);
    const float scale = *scales++ = block_scale(peak, scheme.bits);
    uint8_t* codes = span.codes + column * scheme.bits / 8;
    if (peak >= kInfinityBits) {
      std::memset(codes, 0, scheme.block_size * scheme.bits / 8);
      continue;
    }
    const __m256 inverse = _mm256_set1_ps(1.0f / scale);
    for (int at = 0; at < scheme.block_size; at += kGroupSize) {
      write_codes(codes + at * scheme.bits / 8, scheme.bits, block + at, inverse);
    }
  }
}

template <typename T>
ZPP_AVX2 void decode_as(const Scheme scheme, const Span span, bool accumulate) {
  T* values = static_cast<T*>(span.values);
  const float* scales = span.scales + span.begin / scheme.block_size;
  for (int64_t column = span.begin; column < span.end; column += scheme.block_size) {
    const __m256 scale = _mm256_set1_ps(*scales++);
    for (int64_t at = column; at < column + scheme.block_size; at += kGroupSize) {
      Group group;
      read_codes(span.codes + at * scheme.bits / 8, scheme.bits, group);
      if (scheme.rotate) {
        hadamard(group);
        flip_signs(group, sign_word(scheme.key, at));
      }
      for (int i = 0; i < 4; ++i) {
        group[i] = _mm256_mul_ps(group[i], scale);
        if (accumulate) group[i] = _mm256_add_ps(load(values + at + 8 * i), group[i]);
      }
      store(values + at, group);
    }
  }
}

void encode(const Scheme& scheme, const Span& span) {
  (span.dtype == Dtype::kFloat32 ? encode_as<float> : encode_as<uint16_t>)(scheme, span);
}

void decode(const Scheme& scheme, const Span& span, bool accumulate) {
  (span.dtype == Dtype::kFloat32 ? decode_as<float> : decode_as<uint16_t>)(scheme, span,
                                                                           accumulate);
}

}  // namespace

const Kernels kAvx2 = {encode, decode};

}  // namespace zpp
#endif
