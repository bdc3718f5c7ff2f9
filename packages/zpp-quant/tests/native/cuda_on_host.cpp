// The CUDA kernels for hosted.cpp. stand_in_driver.cpp runs them as _cuda_launches.py chooses.
#include <algorithm>

#include "warp_emulator.h"
// Only after the emulator.
#include "../../csrc/cuda/kernels.cuh"

namespace {

using namespace zpp;
using namespace zpp::cuda;
using Kernel = void(Problem);

struct Kernels {
  Kernel *encode, *decode, *plain_encode, *plain_decode;
};

template <typename Codec>
struct KernelsOf {
  static Kernels get() {
    constexpr bool kPlain = !Codec::kFitsScale;  // The others always rotate.
    return {encode<Codec, false>, decode<Codec, false>, encode<Codec, kPlain>,
            decode<Codec, kPlain>};
  }
};

bool is_plain(const Problem& problem) {
  const auto addresses =
      reinterpret_cast<uintptr_t>(problem.values) | reinterpret_cast<uintptr_t>(problem.codes);
  return problem.rows == 1 && problem.columns % (1 << problem.block_shift) == 0 &&
         !(problem.rotate || problem.stochastic || is_balanced(problem)) && addresses % 16 == 0;
}

}  // namespace

bool run_cuda_emulated(const Problem& problem) {
  const auto launch = [&](Kernel* kernel, int threads) {
    // So few thread blocks that they take several turns even on a small tensor.
    emulator::launch(problem.columns > 4096 ? 2 : 1, threads, [&] { kernel(problem); });
  };
  if (problem.action == Action::kMeasure) {
    for (Kernel* kernel : {measure_rows<false>, measure_columns<>, measure_rows<true>}) {
      launch(kernel, kMeasuringWarps * kWarpSize);
    }
    return true;
  }
  const Kernels kernels = for_codec<KernelsOf>(problem.format);
  if (!kernels.encode) return false;
  if (problem.action == Action::kEncode) {
    launch(is_plain(problem) ? kernels.plain_encode : kernels.encode, 256);
  } else {
    const int team = 1 << (problem.block_shift - kDecodingShift);
    launch(is_plain(problem) ? kernels.plain_decode : kernels.decode, std::max(256, team));
  }
  return true;
}
