#include "warp_emulator.h"
// Only after the emulator.
#include "../../csrc/cuda/kernels.cuh"

bool run_cuda_emulated(const zpp::Problem& problem) {
  using namespace zpp::cuda;
  return for_each_kernel(problem, [&](Kernel* kernel, const Geometry& shape) {
    emulator::require(shape.threads <= kMaxThreads, "beyond the launch bounds");
    // So few thread blocks that they take several turns even on a small tensor.
    emulator::launch(shape.turns > 2 ? 2 : 1, shape.threads, [&] { kernel(problem, shape); });
  });
}
