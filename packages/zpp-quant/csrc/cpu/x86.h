// Packing of codes, for AVX2 and AVX-512.

// Stores the first Used bytes of every Stride bytes.
template <int Stride, int Used>
ZPP_INLINE void store_compacted(uint8_t* target, __m256i x) {
  constexpr int kHalf = 16 / Stride * Used;
  // A shuffle stays within each half of x. So it moves each byte to its place in the output modulo
  // 16, and clears the others, and the halves are merged afterwards.
  using Bytes = int8_t __attribute__((vector_size(32)));
  Bytes order = Bytes{} - 1;
  ZPP_UNROLL for (int i = 0; i < kHalf; ++i) {
    order[i] = order[16 + (kHalf + i) % 16] = i / Used * Stride + i % Used;
  }
  x = _mm256_shuffle_epi8(x, reinterpret_cast<__m256i>(order));
  const __m128i low = _mm256_castsi256_si128(x), high = _mm256_extracti128_si256(x, 1);
  // GCC would copy 12 bytes of a vector by way of the stack, so each store is a power of two.
  if constexpr (kHalf == 12) {
    write(target, _mm_blend_epi32(low, high, 0b1000));
    write(target + 16, high[0]);
  } else if constexpr (kHalf == 6) {
    write(target, (low | high)[0]);
    write(target + 8, _mm_extract_epi32(high, 2));
  } else {
    const __m128i both = low | high;
    std::memcpy(target, &both, 2 * kHalf);
  }
}

// 16 codes of 12 bits, one in each 16-bit lane.
ZPP_INLINE void pack_words(uint8_t* target, __m256i words) {
  store_compacted<4, 3>(target, _mm256_madd_epi16(words, _mm256_set1_epi32(1 | 1 << 28)));
}

// From a code in each byte to two in the low bits of each word.
template <int Bits>
ZPP_INLINE __m256i merge_neighbours(__m256i bytes) {
  return _mm256_maddubs_epi16(bytes, _mm256_set1_epi16(1 | 1 << (8 + Bits)));
}

// 32 codes, one in each byte. Neighbours are merged until they fill whole bytes.
template <int Bits>
ZPP_INLINE void pack_bytes(uint8_t* target, __m256i bytes) {
  if constexpr (Bits == 8) {
    write(target, bytes);
  } else if constexpr (Bits == 1) {
    write(target, _mm256_movemask_epi8(_mm256_slli_epi16(bytes, 7)));
  } else {
    const __m256i twos = merge_neighbours<Bits>(bytes);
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
