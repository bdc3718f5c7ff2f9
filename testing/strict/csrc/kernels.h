// Every operator's CPU kernel, run on the device's tensors under CUDA's rules.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "copies.h"

namespace strict {

constexpr c10::DispatchKeySet kOnHost(c10::DispatchKey::CPU);

// A copy of `value`, in which each tensor is replaced by `change(tensor, is_in_a_list)`.
template <class Change>
c10::IValue map_tensors(const c10::IValue& value, Change&& change, bool is_listed = false) {
  if (value.isTensor()) {
    return value.toTensor().defined() ? c10::IValue(change(value.toTensor(), is_listed)) : value;
  }
  if (!value.isList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const auto& each : value.toListRef()) list.push_back(map_tensors(each, change, true));
  return list;
}

// The device's tensors of one call, each with the CPU tensor that stands in for it.
class Aliases {
 public:
  struct Pair {
    at::Tensor device, host;
    bool writes;
  };

  at::Tensor add(const at::Tensor& tensor, bool writes) {
    for (Pair& pair : pairs) {
      if (pair.device.is_same(tensor)) return pair.writes |= writes, pair.host;
    }
    return pairs.emplace_back(tensor, on_host(tensor), writes).host;
  }

  const Pair* find(const at::Tensor& host) const {
    for (const Pair& pair : pairs) {
      if (pair.host.is_same(host)) return &pair;
    }
    return nullptr;
  }

  std::vector<Pair> pairs;
};

inline at::Generator& device_generator() {
  static auto& generator = *new at::Generator(at::detail::createCPUGenerator());
  return generator;
}

// While it lives, CPU kernels draw from the device's generator.
struct DeviceRandomness {
  DeviceRandomness() { trade(); }
  ~DeviceRandomness() { trade(); }
  static void trade() {
    at::Generator host = at::detail::getDefaultCPUGenerator();
    const auto state = host.get_state();
    host.set_state(device_generator().get_state());
    device_generator().set_state(state);
  }
};

inline void check_devices(const std::string& name, c10::Device one, c10::Device other) {
  TORCH_CHECK(one == other, "Expected all tensors to be on the same device, but ", name, " got ",
              one, " and ", other);
}

// The kernel has resized its `out` argument.
inline void follow_resize(const at::Tensor& tensor, const at::Tensor& host) {
  if (host.storage().data() != tensor.storage().data()) {
    resize_storage(tensor, host.storage().nbytes());
    std::memcpy(tensor.storage().mutable_data(), host.storage().data(), host.storage().nbytes());
  }
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(host.sizes(), host.strides(),
                                                      host.storage_offset());
}

inline void run_kernel(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& arguments = op.schema().arguments();
  const std::string& name = op.operator_name().name;
  const bool takes_indices = name == "aten::index" || name == "aten::_index_put_impl_";
  bool waits = op.hasTag(at::Tag::data_dependent_output) ||
               (op.hasTag(at::Tag::dynamic_output_shape) && !takes_indices);
  std::optional<c10::Device> device;
  std::optional<c10::Device> stray;
  Aliases aliases;
  const size_t first = stack->size() - arguments.size();
  for (size_t at = 0; at < arguments.size(); ++at) {
    c10::IValue& value = (*stack)[first + at];
    const bool writes = arguments[at].alias_info() && arguments[at].alias_info()->isWrite();
    TORCH_CHECK(!value.isGenerator(), "Expected a 'cuda' device type for the generator of ", name);
    if (value.isDevice() && value.toDevice().is_cuda()) {
      device = c10::Device(c10::kCUDA, index_of(value.toDevice()));
      value = c10::Device(c10::kCPU);
    }
    value = map_tensors(value, [&](const at::Tensor& tensor, bool is_listed) {
      if (takes_indices && is_listed) {
        waits |= tensor.is_cpu() || tensor.scalar_type() == at::kBool;
        if (tensor.is_cpu()) return tensor;
      }
      if (!tensor.is_cuda()) {
        // CUDA passes a lone number by value.
        if (tensor.dim() || is_listed || writes) stray = tensor.device();
        return tensor;
      }
      check_devices(name, device.value_or(tensor.device()), tensor.device());
      device = tensor.device();
      return aliases.add(tensor, writes);
    });
  }
  TORCH_CHECK(device, name, " has no tensor on the device");
  check_devices(name, *device, stray.value_or(*device));

  c10::DeviceGuard guard(*device);
  const int lane = lane_of(current_stream(*device));
  const Moment moment = (Lock(), ++timeline.kernels, launch(lane));
  for (const auto& pair : aliases.pairs) touch(pair.device, moment, pair.writes, name);
  {
    std::optional<DeviceRandomness> randomness;
    if (op.hasTag(at::Tag::nondeterministic_seeded)) randomness.emplace();
    op.redispatchBoxed(kOnHost, stack);
  }
  for (const auto& [tensor, host, writes] : aliases.pairs) {
    if (writes && (host.sizes() != tensor.sizes() || host.strides() != tensor.strides())) {
      follow_resize(tensor, host);
      touch(tensor, moment, true, name);
    }
  }
  for (size_t at = first; at < stack->size(); ++at) {
    (*stack)[at] = map_tensors((*stack)[at], [&](const at::Tensor& host, bool) {
      if (const auto* pair = aliases.find(host)) return pair->device;
      TORCH_CHECK(host.layout() == c10::kStrided, "the simulated GPU has no sparse tensors");
      auto tensor = empty_strided(host.sizes(), host.strides(), host.scalar_type(), {}, device, {});
      if (host.numel()) std::memcpy(tensor.data_ptr(), host.data_ptr(), tensor.storage().nbytes());
      touch(tensor, moment, true, name);
      return tensor;
    });
  }
  if (waits) Lock(), host_waits(clock_of(lane), name);
}

// These read no values, and their CPU kernels serve any device.
inline void run_on_metadata(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& self = (*stack)[stack->size() - op.schema().arguments().size()];
  c10::DeviceGuard guard(self.toTensor().device());
  op.redispatchBoxed(kOnHost, stack);
}

// A CUDA build's own kernel would need a driver. The general one calls other operators.
inline void run_composite(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.redispatchBoxed(kOnHost, stack);
}

inline void record_tensor(at::Tensor& tensor, c10::Stream stream) {
  record_stream(tensor.storage().data_ptr(), stream);
}

inline void install_kernels() {
  using Boxed = torch::CppFunction;
  const std::set<std::string> on_metadata = {
      "aten::_reshape_alias",  "aten::as_strided",   "aten::is_set_to",
      "aten::resize_",         "aten::set_",         "aten::unfold",
      "aten::view_as_complex", "aten::view_as_real", "aten::view"};
  const auto library = [](const char* space) {
    return new torch::Library(torch::Library::IMPL, space, c10::DispatchKey::CUDA, __FILE__, 0);
  };
  auto& aten = *library("aten");
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const auto& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findOp(name);
    if (!op || name.getNamespace() != "aten") continue;
    const std::string full = c10::toString(name);
    if (op->hasKernelForDispatchKey(c10::DispatchKey::CPU)) {
      aten.impl(full.c_str(), on_metadata.count(name.name)
                                  ? Boxed::makeFromBoxedFunction<run_on_metadata>()
                                  : Boxed::makeFromBoxedFunction<run_kernel>());
    } else if (op->hasKernelForDispatchKey(c10::DispatchKey::CUDA)) {
      aten.impl(full.c_str(), Boxed::makeFromBoxedFunction<run_composite>());
    }
  }
  if (dispatcher.findOp({"fsdp::chunk_cat_mixed_dtype", ""})) {  // of torch 2.16
    library("fsdp")->impl("chunk_cat_mixed_dtype", Boxed::makeFromBoxedFunction<run_kernel>());
  }
  aten.impl("empty.memory_format", empty);
  aten.impl("empty_strided", empty_strided);
  aten.impl("copy_", copy);
  aten.impl("record_stream", record_tensor);
}

}  // namespace strict
