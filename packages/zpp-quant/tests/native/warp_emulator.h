// Enough of CUDA to run csrc/cuda/kernels.cuh on the host.
//
// Each thread is a coroutine. A warp runs on its own up to the next __syncthreads, so a missing
// barrier gives wrong results, and lanes that disagree about an exchange end the program.
#pragma once

#include <ucontext.h>

#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <vector>

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __shared__ static

inline struct {
  unsigned x;
} threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

enum class Waits { kAtShuffle, kAtBarrier, kForNothing };

// Where a coroutine goes on. swapcontext only starts one, since it makes a system call each time.
using Place = void* [5];

struct Thread {
  ucontext_t context;
  bool has_started;
  Place place;
  std::vector<char> stack = std::vector<char>(1 << 15);
  Waits waits;
  int shuffles;
  uint32_t offered[2];  // A lane may be one exchange ahead of its neighbours.
};

inline Thread threads[1024];
inline Place scheduler;
inline std::function<void()> body;

inline void require(bool condition, const char* otherwise) {
  if (condition) return;
  std::fprintf(stderr, "warp emulator: %s\n", otherwise);
  std::abort();
}

// ASan would take a jump for the end of the frames that it leaves.
#define SWITCHES_STACKS [[gnu::noinline, gnu::no_sanitize_address]] inline

SWITCHES_STACKS void jump(Place to) { __builtin_longjmp(to, 1); }

SWITCHES_STACKS void pause(Waits waits) {
  threads[threadIdx.x].waits = waits;
  if (!__builtin_setjmp(threads[threadIdx.x].place)) jump(scheduler);
}

SWITCHES_STACKS void resume(Thread& thread) {
  static ucontext_t unused;
  if (__builtin_setjmp(scheduler)) return;
  if (thread.has_started) jump(thread.place);
  thread.has_started = true;
  swapcontext(&unused, &thread.context);
}

inline Waits run_warp(unsigned first) {
  do {
    for (threadIdx.x = first; threadIdx.x < first + 32; ++threadIdx.x) {
      resume(threads[threadIdx.x]);
      require(threads[threadIdx.x].waits == threads[first].waits, "the lanes of a warp diverged");
    }
  } while (threads[first].waits == Waits::kAtShuffle);
  return threads[first].waits;
}

inline void start(Thread& thread) {
  getcontext(&thread.context);
  thread.context.uc_stack = {thread.stack.data(), 0, thread.stack.size()};
  thread.shuffles = 0, thread.has_started = false;
  makecontext(&thread.context, [] { body(), pause(Waits::kForNothing); }, 0);
}

inline void launch(unsigned grid, unsigned block, std::function<void()> kernel) {
  require(grid > 0 && block % 32 == 0 && block <= 1024, "not a valid launch");
  body = kernel, gridDim.x = grid, blockDim.x = block;
  for (blockIdx.x = 0; blockIdx.x < grid; ++blockIdx.x) {
    for (unsigned i = 0; i < block; ++i) start(threads[i]);
    for (Waits waits = Waits::kAtBarrier; waits == Waits::kAtBarrier;) {
      // The last warp first, because it is thread 0 that fills shared memory for the others.
      waits = run_warp(block - 32);
      for (unsigned first = 0; first < block - 32; first += 32) {
        require(run_warp(first) == waits, "a warp missed a barrier");
      }
    }
  }
}

template <typename To, typename From>
To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

}  // namespace emulator

inline void __syncthreads() { emulator::pause(emulator::Waits::kAtBarrier); }

template <typename T>
T __shfl_xor_sync(unsigned mask, T value, int lanes) {
  using namespace emulator;
  require(mask == 0xffffffffu && lanes < 32, "only whole warps exchange");
  const int slot = threads[threadIdx.x].shuffles++ % 2;
  threads[threadIdx.x].offered[slot] = bit_cast<uint32_t>(value);
  pause(Waits::kAtShuffle);
  return bit_cast<T>(threads[threadIdx.x ^ lanes].offered[slot]);
}

inline float __int_as_float(int x) { return emulator::bit_cast<float>(x); }
inline int __float_as_int(float x) { return emulator::bit_cast<int>(x); }
inline float __int2float_rn(int x) { return static_cast<float>(x); }
inline int __float2int_rn(float x) { return static_cast<int>(std::nearbyint(x)); }
inline int __float2int_rz(float x) { return static_cast<int>(x); }
inline float __fmaf_rn(float a, float b, float c) { return std::fma(a, b, c); }
inline float __fsqrt_rn(float x) { return std::sqrt(x); }

#ifdef __aarch64__
using __half = __fp16;
#else
using __half = _Float16;
#endif
inline float from_fp16(uint16_t bits) { return emulator::bit_cast<__half>(bits); }
inline uint16_t to_fp16(float x) { return emulator::bit_cast<uint16_t>(static_cast<__half>(x)); }
