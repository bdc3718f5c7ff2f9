// Conversions of 16-bit floats. The toolkit's headers have them too, but NVRTC comes without those.
//
// A pair has its first number in the low half of a word. Rounding is to the nearest, ties to even.

#ifdef __CUDA_ARCH__  // On the host, the emulator has these two.
ZPP_INLINE F from_fp16(uint16_t bits) {
  F x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

ZPP_INLINE uint16_t to_fp16(F x) {
  uint16_t bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}
#endif

#if __CUDA_ARCH__ >= 800
ZPP_INLINE U to_fp16_pair(F first, F second) {
  U pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

ZPP_INLINE U to_bf16_pair(F first, F second) {
  U pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}
#else
ZPP_INLINE U to_fp16_pair(F first, F second) { return to_fp16(first) | U{to_fp16(second)} << 16; }

ZPP_INLINE U to_bf16(F x) {
  const U bits = as_unsigned(as_int(x));
  return magnitude_bits(x) > kInfinityBits ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

ZPP_INLINE U to_bf16_pair(F first, F second) { return to_bf16(first) | to_bf16(second) << 16; }
#endif
