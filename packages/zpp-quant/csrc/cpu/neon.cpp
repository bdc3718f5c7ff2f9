// NEON on AArch64: a group is eight vectors.
#ifdef __aarch64__
#include <arm_neon.h>

#include "kernels.h"

namespace zpp {
namespace {

constexpr int kLanes = 4;
#include "lanes.h"

ZPP_INLINE I round_to_int(F x) { return vcvtnq_s32_f32(x); }
ZPP_INLINE F square_root(F x) { return vsqrtq_f32(x); }
ZPP_INLINE W to_words(I a, I b) {
  return vuzp1q_s16(vreinterpretq_s16_s32(a), vreinterpretq_s16_s32(b));
}
ZPP_INLINE I dot(W a, W b) {
  return vmlal_high_s16(vmull_s16(vget_low_s16(a), vget_low_s16(b)), a, b);
}
ZPP_INLINE F multiply_add(F a, F b, F c) { return vfmaq_f32(c, a, b); }

template <int Stride>
ZPP_INLINE F swap(F x) {
  return Stride == 1 ? vrev64q_f32(x) : vextq_f32(x, x, 2);
}

template <int Size>
ZPP_INLINE F lookup(const float* table, I index) {
  if constexpr (Size == 1) return splat(*table);
  const auto* bytes = reinterpret_cast<const uint8_t*>(table);
  const uint8x16_t order = vreinterpretq_u8_s32(index * 0x04040404 + 0x03020100);
  if constexpr (Size <= 4) return vreinterpretq_f32_u8(vqtbl1q_u8(vld1q_u8(bytes), order));
  if constexpr (Size == 8) return vreinterpretq_f32_u8(vqtbl2q_u8(vld1q_u8_x2(bytes), order));
  return vreinterpretq_f32_u8(vqtbl4q_u8(vld1q_u8_x4(bytes), order));
}

ZPP_INLINE F load(const Bfloat16* source) {
  return vreinterpretq_f32_u32(vshll_n_u16(read<uint16x4_t>(source), 16));
}

ZPP_INLINE F load(const Float16* source) { return vcvt_f32_f16(read<float16x4_t>(source)); }

ZPP_INLINE void store(Bfloat16* target, const Group& group) {
  ZPP_UNROLL for (int i = 0; i < kVectors; i += 2) {
    const U first = bfloat16_bits(group[i]), second = bfloat16_bits(group[i + 1]);
    write(target + i * kLanes, to_words(as_signed(first), as_signed(second)));
  }
}

ZPP_INLINE void store(Float16* target, const Group& group) {
  ZPP_UNROLL for (int i = 0; i < kVectors; i += 2) {
    write(target + i * kLanes, vcvt_high_f16_f32(vcvt_f16_f32(group[i]), group[i + 1]));
  }
}

// Neighbours are merged until each half of a vector is one run of bits.
template <int Bits>
ZPP_INLINE void store_merged(uint8_t* target, uint16x8_t words) {
  const uint32x4_t twos = vreinterpretq_u32_u16(words);
  const uint64x2_t fours = vreinterpretq_u64_u32(vsliq_n_u32(twos, twos >> 16, Bits));
  const uint64x2_t runs = vsliq_n_u64(fours, fours >> 32, 2 * Bits);
  const uint64_t first = runs[0], second = runs[1];
  std::memcpy(target, &first, Bits / 2);
  std::memcpy(target + Bits / 2, &second, Bits / 2);
}

template <int Bits>
ZPP_INLINE void pack(uint8_t* target, const Words& codes) {
  ZPP_UNROLL for (int i = 0; i < kVectors / 2; i += 2, target += 2 * Bits) {
    const uint16x8_t first = vreinterpretq_u16_s16(codes[i]);
    const uint16x8_t second = vreinterpretq_u16_s16(codes[i + 1]);
    if constexpr (Bits == 12) {
      store_merged<12>(target, first);
      store_merged<12>(target + 12, second);
    } else {
      const uint16x8_t pairs = vreinterpretq_u16_u8(
          vuzp1q_u8(vreinterpretq_u8_u16(first), vreinterpretq_u8_u16(second)));
      if constexpr (Bits == 8) {
        write(target, pairs);
      } else {
        store_merged<2 * Bits>(target, vsliq_n_u16(pairs, pairs >> 8, Bits));
      }
    }
  }
}

template <int Bits>
ZPP_INLINE I unpack(const uint8_t* group, int vector) {
  // The window that holds this vector's codes, moved back where it would pass the group's end.
  constexpr int kWindow = Bits <= 6 ? 4 : 16, kLast = 4 * Bits - kWindow;
  const int start = vector * Bits / 2 < kLast ? vector * Bits / 2 : kLast;
  const I first_bit = positions(vector) * Bits - 8 * start;
  if constexpr (Bits <= 6) {
    return vshlq_s32(splat(read<int32_t>(group + start)), 32 - Bits - first_bit);
  } else {
    const I last_bit = first_bit + Bits - 1;
    const uint8x16_t order = vreinterpretq_u8_s32((last_bit >> 3) << 24 | (first_bit >> 3) << 16);
    const I two_bytes = vreinterpretq_s32_u8(vqtbl1q_u8(vld1q_u8(group + start), order));
    return vshlq_s32(two_bytes, 7 - (last_bit & 7));
  }
}

#include "tiles.h"

}  // namespace

bool run_neon(const Problem& problem, int64_t first, int64_t last) {
  return run_tiles(problem, first, last);
}

}  // namespace zpp
#endif
