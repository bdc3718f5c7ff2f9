// The CUDA kernels. NVRTC compiles them at run time, with every function taken for a device's, and
// _cuda_launches.py names them. Tests compile this same file for the host, under a warp emulator.
//
// A thread keeps its share of neighbouring elements in registers, and a team of threads has a
// block. Every thread takes part in every exchange, also where its elements lie past the end of the
// data. Thread blocks take turns until the work is done, so a grid of any size will do. A thread
// block must be whole teams and whole warps.
//
// Note [Plain]
// A plain problem is one row of whole blocks with no rotation, noise or gains, whose values and
// codes start at multiples of 16 bytes. Each kernel has a version for those alone. In the general
// one, finding a thread's place takes more instructions than its elements do, and the registers for
// rotation and gains leave room for too few threads to keep the memory busy.
#pragma once

#include "../gains.h"

#define ZPP_INLINE __device__ __forceinline__

namespace zpp::cuda {

using F = float;
using I = int32_t;
using U = uint32_t;
using W = int32_t;

ZPP_INLINE F as_float(I x) { return __int_as_float(x); }
ZPP_INLINE I as_int(F x) { return __float_as_int(x); }
ZPP_INLINE U as_unsigned(I x) { return static_cast<U>(x); }
ZPP_INLINE I as_signed(U x) { return static_cast<I>(x); }
ZPP_INLINE F to_float(I x) { return __int2float_rn(x); }
ZPP_INLINE I round_to_int(F x) { return __float2int_rn(x); }
ZPP_INLINE I truncate(F x) { return __float2int_rz(x); }
ZPP_INLINE F square_root(F x) { return __fsqrt_rn(x); }
ZPP_INLINE F multiply_add(F a, F b, F c) { return __fmaf_rn(a, b, c); }
ZPP_INLINE I dot(W a, W b) { return a * b; }
ZPP_INLINE W splat_word(I x) { return x; }
ZPP_INLINE I splat(I x) { return x; }
ZPP_INLINE F splat(F x) { return x; }
ZPP_INLINE I one_if(bool condition) { return condition; }

template <int Size>
ZPP_INLINE F lookup(const float* table, I index) {
  return table[index];
}

#include "../codecs.h"
#include "halves.cuh"
#include "memory.cuh"

constexpr int kWarpSize = 32;
// The shares are 16 and 8 elements. So a thread writes 16 bytes of 8-bit codes or of bf16 values,
// and encoding, which has more to do once in each thread, has fewer threads.
constexpr int kEncodingShift = 4, kDecodingShift = 3;
constexpr int kMaxThreads = kMaxBlockSize >> kDecodingShift;
constexpr unsigned kAllLanes = 0xffffffffu;

// Whether the thread block of this turn has any work. A team is 1 << team_shift threads.
ZPP_INLINE bool has_work(const Problem& problem, int team_shift, int64_t turn) {
  return (turn * blockDim.x) >> team_shift < problem.rows * blocks_per_row(problem);
}

// Where a thread's elements are.
template <int Share, bool Plain>
struct Place {
  int64_t block;  // Among those of all rows.
  int64_t row;
  int64_t column;
  int count;       // From 0 to Share.
  int block_size;  // What this row has of the block.
  bool leads;
  bool in_whole_group;

  ZPP_INLINE Place(const Problem& problem, int team_shift, int64_t turn) {
    const int64_t thread = turn * blockDim.x + threadIdx.x;
    block = thread >> team_shift;
    const int offset = (threadIdx.x & ((1 << team_shift) - 1)) * Share;
    if constexpr (Plain) {
      row = 0;
      column = thread * Share;
      block_size = 1 << problem.block_shift;
      count = column < problem.columns ? Share : 0;
    } else {
      const int64_t blocks = blocks_per_row(problem);
      row = block < blocks ? 0 : block / blocks;
      const int64_t start = (block - row * blocks) << problem.block_shift;
      const int64_t rest = row < problem.rows ? problem.columns - start : 0;
      column = start + offset;
      block_size = rest >> problem.block_shift ? 1 << problem.block_shift : static_cast<int>(rest);
      count = greater(lesser(block_size - offset, Share), 0);
    }
    leads = offset == 0 && count > 0;
    in_whole_group = (offset | (kGroupSize - 1)) < block_size;
  }

  ZPP_INLINE int64_t value_index(const Problem& problem) const {
    return row * problem.columns + column;
  }
  template <int Bits>
  ZPP_INLINE uint8_t* codes(const Problem& problem) const {
    return problem.codes + row * ceil_shift(problem.columns * Bits, 3) + (column >> 3) * Bits;
  }
  // Bit i says whether element i is negated.
  ZPP_INLINE U signs(const Problem& problem, bool again) const {
    const U word = keyed_hash(problem.sign_key, static_cast<U>(column >> 5));
    return (again ? next_signs(word) : word) >> (column & 31);
  }
};

template <bool Sum>
ZPP_INLINE I across_lanes(I x, int lanes) {
#pragma unroll
  for (int stride = 1; stride < kWarpSize; stride *= 2) {
    if (stride >= lanes) break;
    const I other = __shfl_xor_sync(kAllLanes, x, stride);
    x = Sum ? x + other : greater(x, other);
  }
  return x;
}

// The sum, or the largest, of a number from each thread of the team.
template <bool Sum>
ZPP_INLINE I across_team(I x, int team_shift) {
  __shared__ I of_warp[kMaxThreads / kWarpSize];
  x = across_lanes<Sum>(x, 1 << team_shift);
  if (team_shift <= 5) return x;
  const int warps = 1 << (team_shift - 5), warp = threadIdx.x / kWarpSize;
  __syncthreads();  // Until here, others may still be reading the last exchange.
  if (threadIdx.x % kWarpSize == 0) of_warp[warp] = x;
  __syncthreads();
  return across_lanes<Sum>(of_warp[(warp & -warps) + (threadIdx.x & (warps - 1))], warps);
}

#include "gains.cuh"

// The steps of a Hadamard transform between threads that are `from` up to `to` apart.
template <int Share>
ZPP_INLINE void mix_threads(F (&x)[Share], int from, int to) {
#pragma unroll
  for (int stride = from; stride < to; stride *= 2) {
    const F sign = threadIdx.x & stride ? -1.0f : 1.0f;
#pragma unroll
    for (F& each : x) each = __fmaf_rn(each, sign, __shfl_xor_sync(kAllLanes, each, stride));
  }
}

template <int Share>
ZPP_INLINE void mix_groups(const Problem& problem, F (&x)[Share]) {
  mix_threads(x, kGroupSize / Share, rotated_groups(problem) * kGroupSize / Share);
}

template <int Share>
ZPP_INLINE void hadamard(F (&x)[Share]) {
#pragma unroll
  for (int stride = 1; stride < Share; stride *= 2) {
#pragma unroll
    for (int i = 0; i < Share; ++i) {
      if (i & stride) continue;
      const F low = x[i], high = x[i + stride];
      x[i] = low + high;
      x[i + stride] = low - high;
    }
  }
  mix_threads(x, 1, kGroupSize / Share);
}

ZPP_INLINE F with_sign_of(F x, U signs, int i) {
  return as_float(as_int(x) ^ (as_signed(signs << (31 - i)) & kSignBit));
}

template <int Share, bool Plain>
ZPP_INLINE void rotate(const Problem& problem, const Place<Share, Plain>& place, bool again,
                       F (&x)[Share]) {
  const U signs = place.signs(problem, again);
  F rotated[Share];
#pragma unroll
  for (int i = 0; i < Share; ++i) rotated[i] = with_sign_of(x[i] * (1.0f / kGroupSize), signs, i);
  hadamard(rotated);
  mix_groups(problem, rotated);
  const F share = 1.0f / to_float(rotated_groups(problem));
#pragma unroll
  for (int i = 0; i < Share; ++i)
    x[i] = place.in_whole_group ? rotated[i] * share : x[i] * kTailGain;
}

template <int Share, bool Plain>
ZPP_INLINE void unrotate(const Problem& problem, const Place<Share, Plain>& place, bool again,
                         F (&x)[Share]) {
  const U signs = place.signs(problem, again);
  F restored[Share];
#pragma unroll
  for (int i = 0; i < Share; ++i) restored[i] = x[i];
  mix_groups(problem, restored);
  hadamard(restored);
#pragma unroll
  for (int i = 0; i < Share; ++i) {
    x[i] = place.in_whole_group ? with_sign_of(restored[i], signs, i) : x[i] * kInverseTailGain;
  }
}

// Threads look up different entries of a table, which kernel arguments would serve one at a time.
template <typename Codec>
ZPP_INLINE const Format& format_for(const Problem& problem) {
  if constexpr (Codec::kHasTables) {
    __shared__ Format format;
    if (threadIdx.x == 0) format = problem.format;
    __syncthreads();
    return format;
  } else {
    return problem.format;
  }
}

// This changes nothing in a plain problem, but it lets the compiler drop what that does not need.
ZPP_INLINE void make_plain(Problem& problem) {
  problem.rotate = problem.stochastic = 0;
  problem.piece_count = 0;
  problem.rows = 1;
}

template <typename Codec, bool Plain>
__global__ void __launch_bounds__(kMaxThreads) encode(Problem problem) {
  if constexpr (Plain) make_plain(problem);
  constexpr int kShare = 1 << kEncodingShift;
  const int team_shift = problem.block_shift - kEncodingShift;
  const Codec codec(format_for<Codec>(problem));
  for (int64_t turn = blockIdx.x; has_work(problem, team_shift, turn); turn += gridDim.x) {
    const Place<kShare, Plain> place(problem, team_shift, turn);
    F x[kShare] = {};
    if (place.count) load_values<Plain>(problem, place.value_index(problem), place.count, x);
    if (is_balanced(problem) && place.count) {
      F gains[kShare];
      find_gains(problem, place, gains);
#pragma unroll
      for (int i = 0; i < kShare; ++i) x[i] = over_gain(x[i], gains[i]);
    }
    if (problem.rotate) rotate(problem, place, false, x);
    if (Codec::kFitsScale && rotates_twice(problem)) rotate(problem, place, true, x);

    I peak = 0;
#pragma unroll
    for (const F each : x) peak = greater(peak, magnitude_bits(each));
    peak = across_team<false>(peak, team_shift);
    F scale = block_scale(peak, problem.format.top, is_balanced(problem));
    const bool finite = peak < kInfinityBits;
    const F inverse = 1.0f / scale;
#pragma unroll
    for (F& each : x) each = finite ? each * inverse : 0.0f;

    I codes[kShare];
    if constexpr (Codec::kFitsScale) {
      I energy = 0, overlap = 0;
#pragma unroll
      for (int i = 0; i < kShare; ++i) {
        codes[i] = round_to_int(x[i]);
        energy += dot(codes[i], codes[i]);
      }
      energy = across_team<true>(energy, team_shift);
      typename Codec::Limits limits;
#pragma unroll
      for (int i = 0; i + 1 < Codec::kMagnitudes; ++i) {
        limits[i] = codec.limit(i, energy, place.block_size);
      }
#pragma unroll
      for (I& code : codes) code = codec.nearest(code, limits, overlap);
      scale = Codec::unbiased_scale(scale, energy, across_team<true>(overlap, team_shift));
    } else if (problem.stochastic) {
      const U word = noise_word(problem.noise_key, group_index(problem, place.row, place.column));
#pragma unroll
      for (int i = 0; i < kShare; ++i) {
        codes[i] = codec.stochastic(x[i], noise(word, (place.column & 31) + i));
      }
    } else {
#pragma unroll
      for (int i = 0; i < kShare; ++i) codes[i] = codec.nearest(x[i]);
    }
    if (place.count)
      store_codes<Plain, Codec::kBits>(place.template codes<Codec::kBits>(problem), place.count,
                                       codes);
    if (place.leads) store_scale(problem, place.block, scale);
  }
}

template <typename Codec, bool Plain>
__global__ void __launch_bounds__(kMaxThreads) decode(Problem problem) {
  if constexpr (Plain) make_plain(problem);
  constexpr int kShare = 1 << kDecodingShift;
  const int team_shift = problem.block_shift - kDecodingShift;
  const Codec codec(format_for<Codec>(problem));
  for (int64_t turn = blockIdx.x; has_work(problem, team_shift, turn); turn += gridDim.x) {
    const Place<kShare, Plain> place(problem, team_shift, turn);
    I codes[kShare] = {};
    F x[kShare], before[kShare] = {};
    F scale = 0;
    if (place.count) {
      // First, since unpacking the codes waits for them, and both loads should be in flight.
      scale = load_scale(problem, place.block);
      load_codes<Plain, Codec::kBits>(place.template codes<Codec::kBits>(problem), place.count,
                                      codes);
      if (problem.action == Action::kAdd) {
        load_values<Plain>(problem, place.value_index(problem), place.count, before);
      }
    }
#pragma unroll
    for (int i = 0; i < kShare; ++i) x[i] = codec.level(codes[i]);
    if (is_shifted(problem)) {
      const U word = noise_word(problem.noise_key, group_index(problem, place.row, place.column));
#pragma unroll
      for (int i = 0; i < kShare; ++i) {
        x[i] = without_noise(x[i], noise(word, (place.column & 31) + i));
      }
    }
    if (Codec::kFitsScale && rotates_twice(problem)) unrotate(problem, place, true, x);
    if (problem.rotate) unrotate(problem, place, false, x);
    const bool has_gains = is_balanced(problem) && place.count;
    F gains[kShare] = {};
    if (has_gains) find_gains(problem, place, gains);
#pragma unroll
    for (int i = 0; i < kShare; ++i) {
      x[i] *= scale;
      if (has_gains) x[i] *= gains[i];
      if (problem.action == Action::kAdd) x[i] += before[i];
    }
    if (place.count) store_values<Plain>(problem, place.value_index(problem), place.count, x);
  }
}

}  // namespace zpp::cuda
