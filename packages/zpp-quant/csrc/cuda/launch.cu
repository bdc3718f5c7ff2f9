#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include "kernels.cuh"
#include "launch.h"

namespace zpp::cuda {

const char* launch(const Problem& problem, int device, void* stream) {
  Kernel* const kernel = kernel_for(problem);
  if (!kernel) return "there is no kernel for this format";
  // This module has its own copy of the runtime. The caller restores the current device.
  cudaError_t error = cudaSetDevice(device);
  if (error == cudaSuccess) {
    // Enough thread blocks to keep the largest GPU busy to the end; each takes several turns.
    constexpr int64_t kMaxGrid = 1 << 14;
    const Geometry shape = geometry(problem);
    const auto grid = static_cast<unsigned>(shape.turns < kMaxGrid ? shape.turns : kMaxGrid);
    kernel<<<grid, shape.threads, 0, static_cast<cudaStream_t>(stream)>>>(problem, shape);
    error = cudaGetLastError();
  }
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}

}  // namespace zpp::cuda
