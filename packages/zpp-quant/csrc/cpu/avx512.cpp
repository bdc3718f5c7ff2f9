// AVX-512 F, BW and DQ: a group is two vectors.
#ifdef __x86_64__
// GCC 12 warns about the undefined vectors that its own intrinsics start from.
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>

#include "kernels.h"

ZPP_BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx2,fma,f16c")
namespace zpp {
namespace {

constexpr int kLanes = 16;
#include "lanes.h"
#include "x86.h"

template <typename Vector>
ZPP_INLINE __m512i raw(Vector x) {
  return reinterpret_cast<__m512i>(x);
}

ZPP_INLINE I round_to_int(F x) { return reinterpret_cast<I>(_mm512_cvtps_epi32(x)); }
ZPP_INLINE F square_root(F x) { return _mm512_sqrt_ps(x); }
ZPP_INLINE W to_words(I a, I b) { return reinterpret_cast<W>(_mm512_packs_epi32(raw(a), raw(b))); }
ZPP_INLINE I dot(W a, W b) { return reinterpret_cast<I>(_mm512_madd_epi16(raw(a), raw(b))); }
ZPP_INLINE F multiply_add(F a, F b, F c) { return _mm512_fmadd_ps(a, b, c); }

template <int Stride>
ZPP_INLINE F swap(F x) {
  if constexpr (Stride == 1) return _mm512_permute_ps(x, 0xb1);
  if constexpr (Stride == 2) return _mm512_permute_ps(x, 0x4e);
  if constexpr (Stride == 4) return _mm512_shuffle_f32x4(x, x, 0xb1);
  return _mm512_shuffle_f32x4(x, x, 0x4e);
}

template <int Size>
ZPP_INLINE F lookup(const float* table, I index) {
  if constexpr (Size == 1) return splat(*table);
  if constexpr (Size <= 4) {
    return _mm512_permutevar_ps(_mm512_broadcast_f32x4(_mm_loadu_ps(table)), raw(index));
  }
  return _mm512_permutexvar_ps(raw(index), load(table));
}

ZPP_INLINE F load(const Bfloat16* source) {
  return reinterpret_cast<F>(_mm512_slli_epi32(_mm512_cvtepu16_epi32(read<__m256i>(source)), 16));
}

ZPP_INLINE F load(const Float16* source) { return _mm512_cvtph_ps(read<__m256i>(source)); }

ZPP_INLINE void store(Bfloat16* target, const Group& group) {
  ZPP_UNROLL for (int i = 0; i < kVectors; ++i) {
    write(target + i * kLanes, _mm512_cvtepi32_epi16(raw(bfloat16_bits(group[i]))));
  }
}

ZPP_INLINE void store(Float16* target, const Group& group) {
  ZPP_UNROLL for (int i = 0; i < kVectors; ++i) {
    write(target + i * kLanes, _mm512_cvtps_ph(group[i], _MM_FROUND_TO_NEAREST_INT));
  }
}

template <int Bits>
ZPP_INLINE void pack(uint8_t* target, const Words& codes) {
  // to_words interleaved its two vectors in fours.
  const __m512i order = _mm512_set_epi64(7, 5, 3, 1, 6, 4, 2, 0);
  const __m512i words = _mm512_permutexvar_epi64(order, raw(codes[0]));
  if constexpr (Bits == 12) {
    pack_words(target, _mm512_castsi512_si256(words));
    pack_words(target + 24, _mm512_extracti64x4_epi64(words, 1));
  } else {
    pack_bytes<Bits>(target, _mm512_cvtepi16_epi8(words));
  }
}

template <int Bits>
ZPP_INLINE I unpack(const uint8_t* group, int vector) {
  const __m512i words = _mm512_maskz_loadu_epi32((1 << Bits) - 1, group);
  const I last_bit = positions(vector) * Bits + Bits - 1, word = last_bit >> 5;
  const __m512i last = _mm512_permutexvar_epi32(raw(word), words);
  const __m512i high = _mm512_sllv_epi32(last, raw(31 - (last_bit & 31)));
  if constexpr (32 % Bits == 0) return reinterpret_cast<I>(high);
  // A code may begin in the word before.
  const __m512i before = _mm512_permutexvar_epi32(raw(word - 1), words);
  return reinterpret_cast<I>(high | _mm512_srlv_epi32(before, raw((last_bit & 31) + 1)));
}

#include "tiles.h"

}  // namespace

bool run_avx512(const Problem& problem, int64_t first, int64_t last) {
  return run_tiles(problem, first, last);
}

}  // namespace zpp
ZPP_END_TARGET
#endif
