// What the Python side of the simulated GPU calls, as operators in `torch.ops.strict`.
#include "device.h"
#include "nccl.h"

namespace strict {
namespace {

using Lines = std::vector<std::string>;

void install() {
  // Replacing kernels is the point, so torch need not warn of it.
  struct : c10::WarningHandler {
    void process(const c10::Warning&) override {}
  } silence;
  c10::WarningUtils::WarningHandlerGuard guard(&silence);
  install_device();
  install_kernels();
  install_nccl();
}

// For a kernel that is launched from outside torch's dispatcher.
std::vector<at::Tensor> use(at::TensorList tensors, c10::List<bool> writes, std::string name) {
  const c10::Device device = tensors[0].device();
  const Moment moment = (Lock(), ++timeline.kernels, launch(lane_of(current_stream(device))));
  std::vector<at::Tensor> aliases;
  for (size_t at = 0; at < tensors.size(); ++at) {
    check_devices(name, device, tensors[at].device());
    touch(tensors[at], moment, writes[at], name);
    aliases.push_back(on_host(tensors[at]));
  }
  return aliases;
}

// The violations and launches since the last call, after which no stream has work left.
std::tuple<Lines, Lines> settle() {
  Lock lock;
  host_learns(all_streams());
  launches.stream_ids.clear();
  timeline.waits.clear();
  return {std::exchange(timeline.violations, {}), std::exchange(launches.log, {})};
}

std::vector<int64_t> memory(bool resets_peaks) {
  Lock lock;
  if (resets_peaks) heap.most_allocated = heap.allocated, heap.most_reserved = heap.reserved;
  return {heap.allocated, heap.most_allocated, heap.reserved, heap.most_reserved};
}

void set_batching(bool is_on) {
  Lock lock;
  batch = is_on ? std::optional(++launches.count) : std::nullopt;
}

}  // namespace

TORCH_LIBRARY(strict, library) {
  library.def("install", install);
  library.def("use", use);
  library.def("settle", settle);
  library.def("memory", memory);
  library.def("set_batching", set_batching);
  library.def("resize_storage", resize_storage);
  library.def("waits", [] { return (Lock(), Lines(timeline.waits)); });
  library.def("launches", [] { return (Lock(), Lines(launches.log)); });
  library.def("kernels", [] { return timeline.kernels; });
  library.def("seed", [](int64_t seed) { device_generator().set_current_seed(seed); });
  library.def("random_state", [] { return device_generator().get_state(); });
  library.def("set_random_state", [](at::Tensor state) { device_generator().set_state(state); });
}

}  // namespace strict
