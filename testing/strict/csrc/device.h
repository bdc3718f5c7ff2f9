// The two interfaces through which torch's own code, autograd above all, reaches CUDA.
#pragma once

#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/native/transformers/attention.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <chrono>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#include "memory.h"

namespace strict {

struct Event {
  Clock clock;
  std::chrono::steady_clock::time_point time;
  bool was_queried;
};

struct DeviceGuard : c10::impl::DeviceGuardImplInterface {
  using Device = c10::Device;
  using Index = c10::DeviceIndex;
  using Stream = c10::Stream;

  c10::DeviceType type() const override { return c10::kCUDA; }
  Index deviceCount() const noexcept override { return kDevices; }
  Device getDevice() const override { return {c10::kCUDA, current_device}; }
  void setDevice(Device device) const override { current_device = index_of(device); }
  void uncheckedSetDevice(Device device) const noexcept override { setDevice(device); }
  Device exchangeDevice(Device device) const override {
    return {c10::kCUDA, std::exchange(current_device, index_of(device))};
  }

  Stream getStream(Device device) const override { return current_stream(device); }
  Stream getDefaultStream(Device device) const override { return stream_with(0, device); }
  Stream getStreamFromGlobalPool(Device device, bool) const override {
    return getNewStream(device, 0);
  }
  Stream getNewStream(Device device, int) const override {
    static std::atomic<int> count;
    return stream_with(1 + count++ % kPooledStreams, device);
  }
  Stream exchangeStream(Stream next) const override {
    return stream_with(std::exchange(current_ids[next.device_index()], next.id()), next.device());
  }
  bool queryStream(const Stream& stream) const override {
    Lock lock;
    host_learns(clock_of(lane_of(stream)));
    return true;
  }
  void synchronizeStream(const Stream& stream) const override {
    Lock lock;
    host_waits(clock_of(lane_of(stream)), "Stream.synchronize");
  }
  void synchronizeDevice(Index) const override {
    Lock lock;
    host_waits(all_streams(), "synchronize");
  }
  void recordDataPtrOnStream(const c10::DataPtr& pointer, const Stream& stream) const override {
    record_stream(pointer, stream);
  }

  void record(void** event, const Stream& stream, Index, c10::EventFlag) const override {
    Lock lock;
    if (!*event) *event = new Event;
    as_event(*event) = {clock_of(lane_of(stream)), std::chrono::steady_clock::now(), false};
  }
  void destroyEvent(void* event, Index) const noexcept override {
    delete static_cast<Event*>(event);
  }
  void block(void* event, const Stream& stream) const override {
    Lock lock;
    if (event) clock_of(lane_of(stream)).join(as_event(event).clock);
  }
  // The first answer is no and the second yes, so that code which polls takes both branches.
  bool queryEvent(void* event) const override {
    Lock lock;
    if (!event || as_event(event).clock.is_within(timeline.host)) return true;
    if (!std::exchange(as_event(event).was_queried, true)) return false;
    host_learns(as_event(event).clock);
    return true;
  }
  void synchronizeEvent(void* event) const override {
    Lock lock;
    if (event) host_waits(as_event(event).clock, "Event.synchronize");
  }
  double elapsedTime(void* first, void* second, Index) const override {
    using Milliseconds = std::chrono::duration<double, std::milli>;
    return Milliseconds(as_event(second).time - as_event(first).time).count();
  }

  static Event& as_event(void* event) { return *static_cast<Event*>(event); }
};

struct Hooks : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  int getNumGPUs() const override { return kDevices; }
  c10::DeviceIndex deviceCount() const override { return kDevices; }
  c10::DeviceIndex current_device() const override { return strict::current_device; }
  c10::DeviceIndex getCurrentDevice() const override { return strict::current_device; }
  bool isPinnedPtr(const void* data) const override { return bool(pinned_block_at(data)); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  c10::Allocator* getCUDADeviceAllocator() const override { return &device_allocator; }
};

// DDP times its work with one of these.
struct Timer : c10d::Timer {
  std::optional<int64_t> measureDifference(Event, Event) override { return std::nullopt; }
};

inline void install_device() {
  const auto new_timer = [](c10::Device) { return std::make_unique<Timer>(); };
  c10d::TimerRegistry()->Register(c10::kCUDA, new_timer, c10::REGISTRY_PREFERRED);
  // A CUDA build would ask the driver which attention kernel to use. This leaves the plain one.
  at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(nullptr);
  c10::impl::DeviceGuardImplRegistrar(c10::kCUDA, new DeviceGuard);
  c10::SetAllocator(c10::kCUDA, &device_allocator);
  // torch has made its hooks by now, and has no setter. Ours have no fields, so they fit there.
  static_assert(sizeof(Hooks) == sizeof(at::CUDAHooksInterface));
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;
}

}  // namespace strict
