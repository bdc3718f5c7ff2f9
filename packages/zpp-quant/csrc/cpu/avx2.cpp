// AVX2 with FMA and F16C: a group is four vectors.
#ifdef __x86_64__
#include <immintrin.h>

#include "kernels.h"

ZPP_BEGIN_TARGET("avx2,fma,f16c")
namespace zpp {
namespace {

constexpr int kLanes = 8;
#include "lanes.h"
#include "x86.h"

template <typename Vector>
ZPP_INLINE __m256i raw(Vector x) {
  return reinterpret_cast<__m256i>(x);
}

ZPP_INLINE I round_to_int(F x) { return reinterpret_cast<I>(_mm256_cvtps_epi32(x)); }
ZPP_INLINE F square_root(F x) { return _mm256_sqrt_ps(x); }
ZPP_INLINE W to_words(I a, I b) { return reinterpret_cast<W>(_mm256_packs_epi32(raw(a), raw(b))); }
ZPP_INLINE I dot(W a, W b) { return reinterpret_cast<I>(_mm256_madd_epi16(raw(a), raw(b))); }
ZPP_INLINE F multiply_add(F a, F b, F c) { return _mm256_fmadd_ps(a, b, c); }

template <int Stride>
ZPP_INLINE F swap(F x) {
  if constexpr (Stride == 1) return reinterpret_cast<F>(_mm256_shuffle_epi32(raw(x), 0xb1));
  if constexpr (Stride == 2) return reinterpret_cast<F>(_mm256_shuffle_epi32(raw(x), 0x4e));
  return _mm256_permute2f128_ps(x, x, 1);
}

template <int Size>
ZPP_INLINE F lookup(const float* table, I index) {
  if constexpr (Size == 1) {
    return splat(*table);
  } else if constexpr (Size <= 4) {
    const __m128 four = _mm_loadu_ps(table);
    return _mm256_permutevar_ps(_mm256_set_m128(four, four), raw(index));
  } else if constexpr (Size == 8) {
    return _mm256_permutevar8x32_ps(load(table), raw(index));
  } else {
    return index > 7 ? lookup<8>(table + 8, index) : lookup<8>(table, index);
  }
}

ZPP_INLINE F load(const Bfloat16* source) {
  const __m256i twice = _mm256_broadcastsi128_si256(read<__m128i>(source));
  return reinterpret_cast<F>(
      _mm256_shuffle_epi8(twice, raw(positions(0) * 0x02020000 + 0x01008080)));
}

ZPP_INLINE F load(const Float16* source) { return _mm256_cvtph_ps(read<__m128i>(source)); }

// Packing interleaves its two vectors in fours. This undoes that.
ZPP_INLINE __m256i in_order(__m256i words) { return _mm256_permute4x64_epi64(words, 0xd8); }

// This gives what bfloat16_bits does, with fewer instructions because it treats 16 words at a time.
// It rounds ties away from zero, which leaves their low words 0, and then makes those results even.
ZPP_INLINE void store(Bfloat16* target, const Group& group) {
  const __m256i low_words_first = _mm256_broadcastsi128_si256(
      _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15));
  ZPP_UNROLL for (int i = 0; i < kVectors; i += 2) {
    const __m256i a =
        _mm256_shuffle_epi8(raw(as_unsigned(as_int(group[i])) + 0x8000u), low_words_first);
    const __m256i b =
        _mm256_shuffle_epi8(raw(as_unsigned(as_int(group[i + 1])) + 0x8000u), low_words_first);
    const __m256i is_tie = _mm256_subs_epu16(_mm256_set1_epi16(1), _mm256_unpacklo_epi64(a, b));
    write(target + i * kLanes, in_order(_mm256_andnot_si256(is_tie, _mm256_unpackhi_epi64(a, b))));
  }
}

ZPP_INLINE void store(Float16* target, const Group& group) {
  ZPP_UNROLL for (int i = 0; i < kVectors; ++i) {
    write(target + i * kLanes, _mm256_cvtps_ph(group[i], _MM_FROUND_TO_NEAREST_INT));
  }
}

template <int Bits>
ZPP_INLINE void pack(uint8_t* target, const Words& codes) {
  if constexpr (Bits == 12) {
    pack_words(target, in_order(raw(codes[0])));
    pack_words(target + 24, in_order(raw(codes[1])));
  } else {
    // Runs of four codes alternate between the two halves of this vector.
    const __m256i mixed = _mm256_packus_epi16(raw(codes[0]), raw(codes[1]));
    if constexpr (Bits == 4) {
      // A packed run is one word, and interleaving words is quicker than a shuffle across halves.
      const __m256i twos = merge_neighbours<Bits>(mixed), runs = _mm256_packus_epi16(twos, twos);
      write(target,
            _mm_unpacklo_epi16(_mm256_castsi256_si128(runs), _mm256_extracti128_si256(runs, 1)));
    } else {
      pack_bytes<Bits>(target, _mm256_permutevar8x32_epi32(mixed, raw(I{0, 4, 1, 5, 2, 6, 3, 7})));
    }
  }
}

template <int Bits>
ZPP_INLINE I unpack(const uint8_t* group, int vector) {
  // The window that holds this vector's codes, moved back where it would pass the group's end.
  constexpr int kWindow = Bits <= 4 ? 4 : 16, kLast = 4 * Bits - kWindow;
  const int start = vector * Bits < kLast ? vector * Bits : kLast;
  const I first_bit = positions(vector) * Bits - 8 * start;
  if constexpr (Bits <= 4) {
    return as_signed(as_unsigned(splat(read<int32_t>(group + start))) << (32 - Bits - first_bit));
  } else {
    const I last_bit = first_bit + Bits - 1, last_byte = last_bit >> 3;
    const __m256i window = _mm256_broadcastsi128_si256(read<__m128i>(group + start));
    const I order = last_byte << 24 | (first_bit >> 3) << 16;
    const U two_bytes = reinterpret_cast<U>(_mm256_shuffle_epi8(window, raw(order)));
    return as_signed(two_bytes << (7 - (last_bit & 7)));
  }
}

#include "tiles.h"

}  // namespace

bool run_avx2(const Problem& problem, int64_t first, int64_t last) {
  return run_tiles(problem, first, last);
}

}  // namespace zpp
ZPP_END_TARGET
#endif
