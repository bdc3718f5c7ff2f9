// Packing of codes, for AVX2 and AVX-512.

// Stores the first Used bytes of every Stride bytes.
template <int Stride, int Used>
ZPP_INLINE void store_compacted(uint8_t* target, __m256i x) {
  using Bytes = int8_t __attribute__((vector_size(32)));
  Bytes order{};
  ZPP_UNROLL for (int i = 0; i < 16; ++i) order[i] = order[i + 16] = i / Used * Stride + i % Used;
  x = _mm256_shuffle_epi8(x, reinterpret_cast<__m256i>(order));
  constexpr int kHalf = 16 / Stride * Used;
  const __m128i low = _mm256_castsi256_si128(x), high = _mm256_extracti128_si256(x, 1);
  std::memcpy(target, &low, kHalf);
  std::memcpy(target + kHalf, &high, kHalf);
}

// 16 codes of 12 bits, one in each 16-bit lane.
ZPP_INLINE void pack_words(uint8_t* target, __m256i words) {
  store_compacted<4, 3>(target, _mm256_madd_epi16(words, _mm256_set1_epi32(1 | 1 << 28)));
}

// 32 codes, one in each byte. Neighbours are merged until they fill whole bytes.
template <int Bits>
ZPP_INLINE void pack_bytes(uint8_t* target, __m256i bytes) {
  if constexpr (Bits == 8) {
    write(target, bytes);
  } else if constexpr (Bits == 1) {
    write(target, _mm256_movemask_epi8(_mm256_slli_epi16(bytes, 7)));
  } else {
    const __m256i twos = _mm256_maddubs_epi16(bytes, _mm256_set1_epi16(1 | 1 << (8 + Bits)));
    const __m256i fours = _mm256_madd_epi16(twos, _mm256_set1_epi32(1 | 1 << (16 + 2 * Bits)));
    if constexpr (Bits == 4) {
      store_compacted<2, 1>(target, twos);
    } else if constexpr (Bits % 2 == 0) {
      store_compacted<4, Bits / 2>(target, fours);
    } else {
      const __m256i eights = _mm256_or_si256(fours, _mm256_srli_epi64(fours, 32 - 4 * Bits));
      store_compacted<8, Bits>(target, eights);
    }
  }
}
