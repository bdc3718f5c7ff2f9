#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include "kernels.cuh"
#include "launch.h"

namespace zpp::cuda {

const char* launch(const Problem& problem, int device, void* stream) {
  // This module has its own copy of the runtime. The caller restores the current device.
  cudaError_t error = cudaSetDevice(device);
  const bool is_known = for_each_kernel(problem, [&](Kernel* kernel, const Geometry& shape) {
    if (error != cudaSuccess) return;
    // Enough thread blocks to keep the largest GPU busy to the end; each takes several turns.
    constexpr int64_t kMaxGrid = 1 << 14;
    const auto grid = static_cast<unsigned>(shape.turns < kMaxGrid ? shape.turns : kMaxGrid);
    kernel<<<grid, shape.threads, 0, static_cast<cudaStream_t>(stream)>>>(problem, shape);
    error = cudaGetLastError();
  });
  if (!is_known) return "there is no kernel for this format";
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}

}  // namespace zpp::cuda
