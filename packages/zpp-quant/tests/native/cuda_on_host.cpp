#include "warp_emulator.h"
// Only after the emulator.
#include "../../csrc/cuda/kernels.cuh"

bool run_cuda_emulated(const zpp::Problem& problem) {
  const auto kernel = zpp::cuda::kernel_for(problem);
  if (!kernel) return false;
  const zpp::cuda::Geometry shape = zpp::cuda::geometry(problem);
  emulator::require(shape.threads <= zpp::cuda::kMaxThreads, "beyond the launch bounds");
  // So few thread blocks that they take several turns even on a small tensor.
  emulator::launch(shape.turns > 2 ? 2 : 1, shape.threads, [&] { kernel(problem, shape); });
  return true;
}
