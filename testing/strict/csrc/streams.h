// Streams, events and the host's waits. Work runs at once, and vector clocks record what order a
// real GPU would have promised.
#pragma once

#include <c10/core/Stream.h>

#include <algorithm>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <vector>

namespace strict {

constexpr int kDevices = 8, kPooledStreams = 32;

// For each stream, how many of its operations are known to have ended.
class Clock {
 public:
  int64_t operator[](size_t lane) const { return lane < ticks_.size() ? ticks_[lane] : 0; }
  int64_t tick(size_t lane) {
    ticks_.resize(std::max(ticks_.size(), lane + 1));
    return ++ticks_[lane];
  }
  bool is_within(const Clock& other) const {
    for (size_t at = 0; at < ticks_.size(); ++at) {
      if (ticks_[at] > other[at]) return false;
    }
    return true;
  }
  void join(const Clock& other) {
    ticks_.resize(std::max(ticks_.size(), other.ticks_.size()));
    for (size_t at = 0; at < other.ticks_.size(); ++at) {
      ticks_[at] = std::max(ticks_[at], other.ticks_[at]);
    }
  }

 private:
  std::vector<int64_t> ticks_;
};

// One operation: the lane of its stream, and its number there.
struct Moment {
  int lane;
  int64_t tick;
  bool precedes(const Clock& clock) const { return tick <= clock[lane]; }
};

struct Timeline {
  std::recursive_mutex mutex;
  std::map<int, Clock> streams;
  Clock host;
  // Each runs once the host knows that all of its moments have passed.
  std::vector<std::pair<std::vector<Moment>, std::function<void()>>> deferred;
  std::vector<std::string> waits, violations;
  int64_t kernels = 0;
};

// Never destroyed, because tensors are freed until the process is gone.
inline Timeline& timeline = *new Timeline;
struct Lock : std::lock_guard<std::recursive_mutex> {
  Lock() : lock_guard(timeline.mutex) {}
};

// As in CUDA, a new thread starts on device 0 and on the default streams.
inline thread_local c10::DeviceIndex current_device = 0;
inline thread_local c10::StreamId current_ids[kDevices] = {};

inline c10::DeviceIndex index_of(c10::Device device) {
  TORCH_CHECK(device.index() < kDevices, "invalid device ordinal ", int(device.index()));
  return device.has_index() ? device.index() : current_device;
}

inline c10::Stream stream_with(c10::StreamId id, c10::Device device) {
  return c10::Stream(c10::Stream::UNSAFE, c10::Device(c10::kCUDA, index_of(device)), id);
}

inline c10::Stream current_stream(c10::Device device) {
  return stream_with(current_ids[index_of(device)], device);
}

inline int lane_of(c10::Stream stream) {
  return stream.id() ? kDevices + stream.id() : stream.device_index();
}

inline std::string name_of(int lane) {
  if (lane < kDevices) return "the default stream";
  const auto id = std::to_string(lane - kDevices);
  return lane - kDevices > kPooledStreams ? "NCCL's stream " + id : "stream " + id;
}

// Work that is queued from now on follows all that the host has waited for.
inline Clock& clock_of(int lane) {
  Clock& clock = timeline.streams[lane];
  clock.join(timeline.host);
  return clock;
}

inline Moment launch(int lane) { return {lane, clock_of(lane).tick(lane)}; }

inline void host_learns(const Clock& clock) {
  timeline.host.join(clock);
  auto deferred = std::exchange(timeline.deferred, {});
  for (auto& each : deferred) {
    const auto has_passed = [](Moment moment) { return moment.precedes(timeline.host); };
    if (std::all_of(each.first.begin(), each.first.end(), has_passed)) {
      each.second();
    } else {
      timeline.deferred.push_back(std::move(each));
    }
  }
}

inline void host_waits(const Clock& clock, const std::string& cause) {
  if (!clock.is_within(timeline.host)) timeline.waits.push_back(cause);
  host_learns(clock);
}

inline Clock all_streams() {
  Clock all;
  for (const auto& each : timeline.streams) all.join(each.second);
  return all;
}

// It is also kept, in case the code under test catches the error.
[[noreturn]] inline void violate(const std::string& message) {
  Lock lock;
  timeline.violations.push_back(message);
  TORCH_CHECK(false, "strict mode: ", message);
}

}  // namespace strict
