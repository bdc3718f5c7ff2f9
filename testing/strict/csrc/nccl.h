// Collectives on the device's tensors. gloo moves the bytes, under NCCL's rules.
#pragma once

#include <c10/core/StreamGuard.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "kernels.h"

namespace strict {

using Works = std::vector<c10::intrusive_ptr<c10d::Work>>;

struct Launches {
  // A line for each message or collective: its launch's number, group, kind, peers and bytes.
  std::vector<std::string> log;
  int64_t count = 0;
  std::map<std::string, c10::StreamId> stream_ids;
};

inline Launches& launches = *new Launches;
// The number of the launch that this thread's batch_isend_irecv makes, if it is in one.
inline thread_local std::optional<int64_t> batch;

// Waiting for it holds up the current stream. Until then it keeps its tensors, as NCCL's does.
class DeviceWork : public c10d::Work {
 public:
  DeviceWork(Works inner, c10::Stream stream, std::vector<at::Tensor> kept,
             std::vector<at::Tensor> outputs)
      : inner_(std::move(inner)), stream_(stream), kept_(std::move(kept)), outputs_(outputs) {
    Lock lock;
    done_ = clock_of(lane_of(stream));
  }

  // NCCL's watchdog keeps the tensors of work that nobody waits for, until it has ended.
  ~DeviceWork() override {
    for (const auto& tensor : kept_) record_stream(tensor.storage().data_ptr(), stream_);
  }

  bool wait(std::chrono::milliseconds) override {
    move_bytes();
    Lock(), clock_of(lane_of(current_stream(stream_.device()))).join(done_);
    kept_.clear();
    return true;
  }
  void synchronize() override { wait(kNoTimeout); }
  bool isCompleted() override { return inner_.empty(); }

  std::vector<at::Tensor> result() override { return outputs_; }

  // NCCL's is complete from the start, and carries an event.
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    move_bytes();
    c10::StreamGuard guard(stream_);
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(),
                                                           std::vector{stream_.device()});
    future->markCompleted(result());
    return future;
  }

 private:
  void move_bytes() {
    for (const auto& work : std::exchange(inner_, {})) work->wait();
  }

  Works inner_;
  c10::Stream stream_;
  std::vector<at::Tensor> kept_, outputs_;
  Clock done_;
};

// One call of an operator of c10d, whose tensors it has replaced by aliases on the stack.
struct Call {
  Call(const c10::OperatorHandle& op, torch::jit::Stack& stack)
      : name(op.operator_name().name.substr(6)), is_pair(name == "send" || name == "recv_") {
    const auto& arguments = op.schema().arguments();
    for (size_t at = 0; at < arguments.size(); ++at) {
      const std::string& argument = arguments[at].name();
      c10::IValue& value = stack[stack.size() - arguments.size() + at];
      const bool writes = !argument.starts_with("input") && name != "send" && name != "barrier";
      value = map_tensors(value, [&](const at::Tensor& tensor, bool) {
        has_host_tensor |= !tensor.is_cuda();
        return tensor.is_cuda() ? aliases.add(tensor, writes) : tensor;
      });
      named[argument] = value;
    }
    group = named["process_group"].toCustomClass<c10d::ProcessGroup>();
  }

  void check(bool is_nccl) {
    if (has_host_tensor) violate(name + " has tensors on the host and on the device");
    if (!is_nccl && is_pair) violate("gloo cannot send or receive a tensor on the device");
    if (name == "recv_any_source_") violate("NCCL cannot receive from any source");
    if (is_pair && named["tag"].toInt()) violate("NCCL ignores tags, but " + name + " has one");
    if (is_pair && !batch) violate(name + " is outside batch_isend_irecv, so NCCL may hang");
    for (const auto& pair : aliases.pairs) {
      check_devices(name, aliases.pairs[0].device.device(), pair.device.device());
      if (!pair.device.is_non_overlapping_and_dense()) violate(name + " has a strided tensor");
      if (pair.device.scalar_type() == at::kShort) violate("NCCL has no type for int16");
    }
  }

  void log() {
    const int64_t number = is_pair ? *batch : ++launches.count;
    const int rank = group->getRank();
    const auto line = [&](const std::string& kind, int from, int to, size_t nbytes) {
      launches.log.push_back(
          c10::str(number, " ", group->getGroupName(), " ", kind, " ", from, " ", to, " ", nbytes));
    };
    const auto bytes = [&](const char* argument, int at = 0) {
      return named[argument].toTensorList().get(at).nbytes();
    };
    if (name == "send") return line("pair", rank, named["dst"].toInt(), bytes("tensors"));
    if (name == "recv_") return line("pair", named["src"].toInt(), rank, bytes("tensors"));
    size_t nbytes = 0;  // All ranks must pass as many, unless the operator says otherwise.
    if (name.starts_with("allreduce") || name == "broadcast_") nbytes = bytes("tensors");
    if (name.ends_with("_base_") && (name != "alltoall_base_" || is_even())) {
      nbytes = aliases.pairs.back().device.nbytes();
    }
    line(name, -1, -1, nbytes);
    for (int peer = 0; name == "alltoall_" && peer < group->getSize(); ++peer) {
      if (peer == rank) continue;
      line("part", rank, peer, bytes("input_tensors", peer));
      line("part", peer, rank, bytes("output_tensors", peer));
    }
  }

  bool is_even() { return named["input_split_sizes"].toIntList().empty(); }

  // gloo's own wants parts of one size.
  Works all_to_all() {
    const auto gloo = group->getBackend(c10::kCUDA);
    const auto outputs = named["output_tensors"].toTensorVector();
    const auto inputs = named["input_tensors"].toTensorVector();
    const int size = group->getSize();
    TORCH_CHECK(int(inputs.size()) == size && int(outputs.size()) == size, "one part per rank");
    Works works;
    for (int peer = 0; peer < size; ++peer) {
      std::vector<at::Tensor> output{outputs[peer]}, input{inputs[peer]};
      if (peer == group->getRank()) {
        outputs[peer].copy_(inputs[peer]);
        continue;
      }
      if (outputs[peer].numel()) works.push_back(gloo->recv(output, peer, 1));
      if (inputs[peer].numel()) works.push_back(gloo->send(input, peer, 1));
    }
    return works;
  }

  const std::string name;
  const bool is_pair;
  bool has_host_tensor = false;
  std::map<std::string, c10::IValue> named;
  c10::intrusive_ptr<c10d::ProcessGroup> group;
  Aliases aliases;
};

inline void run_collective(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                           torch::jit::Stack* stack) {
  keys =
      keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
  if (!keys.has(c10::DispatchKey::CUDA)) return op.redispatchBoxed(keys, stack);
  const size_t first = stack->size() - op.schema().arguments().size();
  Call call(op, *stack);
  const bool is_nccl = call.group->getBackendType() == c10d::ProcessGroup::NCCL;
  call.check(is_nccl);

  const bool is_async = call.is_pair || call.named["async_op"].toBool();
  const c10::Stream caller = current_stream(call.aliases.pairs[0].device.device());
  c10::Stream stream = caller;
  std::vector<at::Tensor> kept, outputs;
  {
    Lock lock;
    if (is_nccl) call.log();
    if (is_async) {
      const c10::StreamId next = kPooledStreams + 1 + launches.stream_ids.size();
      const auto id = launches.stream_ids.try_emplace(call.group->getGroupName(), next).first;
      stream = stream_with(id->second, caller.device());
      clock_of(lane_of(stream)).join(clock_of(lane_of(caller)));
    }
    const Moment moment = launch(lane_of(stream));
    for (const auto& [tensor, _, writes] : call.aliases.pairs) {
      touch(tensor, moment, writes, call.name);
      call.is_pair ? record_stream(tensor.storage().data_ptr(), stream) : kept.push_back(tensor);
      if (writes) outputs.push_back(tensor);
    }
    if (!is_nccl || call.name == "barrier") host_waits(clock_of(lane_of(stream)), call.name);
  }

  at::DisableRecordFunctionGuard unprofiled;     // gloo's messages must not outlive a profile.
  for (const auto& pair : call.aliases.pairs) {  // gloo minds the shapes, and NCCL does not.
    if (!call.name.starts_with("_") || !pair.host.is_contiguous()) continue;
    pair.host.unsafeGetTensorImpl()->set_sizes_contiguous({pair.host.numel()});
  }
  Works inner;
  if (call.name == "alltoall_") {
    inner = call.all_to_all();
    stack->resize(first + 2);
  } else {
    op.redispatchBoxed(kOnDevice, stack);
    inner.push_back(stack->back().toCustomClass<c10d::Work>());
  }
  for (size_t at = first; at + 1 < stack->size(); ++at) {
    (*stack)[at] = map_tensors((*stack)[at], [&](const at::Tensor& host, bool) {
      return call.aliases.find(host)->device;
    });
  }
  c10::intrusive_ptr<c10d::Work> work = c10::make_intrusive<DeviceWork>(
      std::move(inner), stream, std::move(kept), std::move(outputs));
  if (!is_async) work->wait();
  stack->back() = c10::IValue(work);
}

inline void install_nccl() {
  const auto key = c10::DispatchKey::BackendSelect;  // It comes before the kernels that call gloo.
  auto& library = *new torch::Library(torch::Library::IMPL, "c10d", key, __FILE__, 0);
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const auto& name : dispatcher.getAllOpNames()) {
    if (name.getNamespace() == "c10d" && !dispatcher.findOp(name)->schema().returns().empty()) {
      library.impl(name.name.c_str(), torch::CppFunction::makeFromBoxedFunction<run_collective>());
    }
  }
}

}  // namespace strict
