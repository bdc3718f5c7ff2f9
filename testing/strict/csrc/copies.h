// Allocating tensors on the device, and copying to and from it.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty_like.h>
#include <c10/core/DeviceGuard.h>

#include "memory.h"

namespace strict {

// CUDA stages a copy of so many pageable bytes at once. For more, it may hold the host up.
constexpr size_t kStagedBytes = 64 << 10;
constexpr c10::DispatchKeySet kOnDevice(c10::DispatchKey::CUDA);

inline at::Tensor empty(c10::IntArrayRef size, std::optional<c10::ScalarType> dtype,
                        std::optional<c10::Layout>, std::optional<c10::Device> device,
                        std::optional<bool>, std::optional<c10::MemoryFormat> format) {
  c10::DeviceGuard guard(*device);
  const auto type = c10::dtype_or_default(dtype);
  return at::detail::empty_generic(size, &device_allocator, kOnDevice, type, format);
}

inline at::Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride,
                                std::optional<c10::ScalarType> dtype, std::optional<c10::Layout>,
                                std::optional<c10::Device> device, std::optional<bool>) {
  c10::DeviceGuard guard(*device);
  const auto type = c10::dtype_or_default(dtype);
  return at::detail::empty_strided_generic(size, stride, &device_allocator, kOnDevice, type);
}

inline std::string bytes_of(const Block& block, const Region& region) {
  std::string bytes;
  region.each_run(
      [&](int64_t start, int64_t stop) { bytes.append(block.data + start, stop - start); });
  return bytes;
}

inline Region region_in(const Block& block, const at::Tensor& tensor) {
  Region region = Region::of(tensor);
  const int64_t shift = static_cast<const char*>(tensor.storage().data()) - block.data;
  region.start += shift, region.stop += shift;
  return region;
}

// The host finds NaNs in `tensor` until it has waited for the copy that fills it.
inline void withhold(const SharedBlock& block, const at::Tensor& tensor, Moment moment) {
  const Region region = region_in(*block, tensor);
  const auto deliver = [block, region, bytes = bytes_of(*block, region)] {
    size_t done = 0;
    region.each_run([&](int64_t start, int64_t stop) {
      done += bytes.copy(block->data + start, stop - start, done);
    });
  };
  timeline.deferred.emplace_back(std::vector{moment}, deliver);
  region.each_run([&](int64_t start, int64_t stop) {
    std::memset(block->data + start, kUnwritten, stop - start);
  });
}

// The host must leave `tensor` alone until it has waited for the copy that reads it.
inline void watch(const SharedBlock& block, const at::Tensor& tensor, Moment moment) {
  const Region region = region_in(*block, tensor);
  const auto compare = [block, region, bytes = bytes_of(*block, region)] {
    if (bytes != bytes_of(*block, region)) {
      timeline.violations.push_back("race with the host: it changed pinned memory during a copy");
    }
  };
  timeline.deferred.emplace_back(std::vector{moment}, compare);
}

inline at::Tensor& copy(at::Tensor& to, const at::Tensor& from, bool non_blocking) {
  if (to.is_same(from) || !to.numel()) return to;
  const at::Tensor& remote = from.is_cuda() ? from : to;
  const int lane = lane_of(current_stream(remote.device()));
  const auto local = [](const at::Tensor& each) { return each.is_cuda() ? on_host(each) : each; };
  const at::Tensor source = local(from), target = local(to);
  {
    // Not for the dispatcher's other keys, which have seen this copy already.
    c10::impl::ExcludeDispatchKeyGuard guard(c10::autograd_dispatch_keyset_with_ADInplaceOrView);
    target.copy_(source);
  }
  Lock lock;
  // Between two devices, the copy follows the current streams of both, and both follow the copy.
  const int other = to.is_cuda() ? lane_of(current_stream(to.device())) : lane;
  clock_of(lane).join(clock_of(other));
  const Moment moment = launch(lane);
  clock_of(other).join(clock_of(lane));
  ++timeline.kernels;
  if (from.is_cuda()) touch(from, moment, false, "copy_");
  if (to.is_cuda()) touch(to, moment, true, "copy_");
  if (from.is_cuda() && to.is_cuda()) return to;

  const at::Tensor& host = to.is_cuda() ? from : to;
  // CUDA converts and gathers on the host, through pageable memory.
  const bool is_direct = host.is_non_overlapping_and_dense() && to.dtype() == from.dtype();
  const auto pinned = is_direct ? pinned_block_at(host.storage().data()) : nullptr;
  if (non_blocking && pinned) {
    (to.is_cuda() ? watch : withhold)(pinned, host, moment);
  } else if (!non_blocking || from.is_cuda()) {
    host_waits(clock_of(lane), to.is_cuda() ? "copy to the device" : "copy to the host");
  } else if (host.nbytes() > kStagedBytes) {
    timeline.waits.push_back("copy of pageable memory to the device");
  }
  return to;
}

// Unlike CUDA's, it keeps no contents, which FSDP2 does not need.
inline void resize_storage(const at::Tensor& tensor, int64_t nbytes) {
  c10::DeviceGuard guard(tensor.device());
  tensor.storage().set_data_ptr_noswap(device_allocator.allocate(nbytes));
  tensor.storage().set_nbytes(nbytes);
}

}  // namespace strict
