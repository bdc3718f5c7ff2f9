// The device's memory, which is host memory that remembers which streams have used it.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Allocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include <cstring>
#include <memory>
#include <set>

#include "streams.h"

namespace strict {

// Bytes that nothing has written yet are NaN in every floating-point type.
constexpr int kUnwritten = 0xFF;

// The bytes that a tensor covers in its storage.
struct Region {
  int64_t start, stop, width;
  c10::DimVector sizes, strides;

  static Region whole(int64_t nbytes) { return {0, nbytes, nbytes, {}, {}}; }
  static Region of(const at::Tensor& tensor) {
    const int64_t width = tensor.element_size(), start = tensor.storage_offset() * width;
    Region region{start, start + width, width, {}, {}};
    for (int64_t dim = tensor.dim() - 1; dim >= 0; --dim) {
      const int64_t size = tensor.size(dim), stride = tensor.stride(dim) * width;
      region.stop += (size - 1) * stride;
      if (stride == region.width) {
        region.width *= size;
      } else if (size > 1 && stride) {
        region.sizes.push_back(size), region.strides.push_back(stride);
      }
    }
    return region;
  }

  template <class Visit>
  void each_run(Visit visit, int64_t offset = 0, size_t dim = 0) const {
    if (dim == sizes.size()) return visit(start + offset, start + offset + width);
    for (int64_t at = 0; at < sizes[dim]; ++at)
      each_run(visit, offset + at * strides[dim], dim + 1);
  }

  bool overlaps(const Region& other) const {
    if (stop <= other.start || other.stop <= start) return false;
    std::map<int64_t, int64_t> starts_by_stop;
    each_run([&](int64_t first, int64_t last) { starts_by_stop[last] = first; });
    bool found = false;
    other.each_run([&](int64_t first, int64_t last) {
      const auto next = starts_by_stop.upper_bound(first);
      found |= next != starts_by_stop.end() && next->second < last;
    });
    return found;
  }
};

struct Access {
  Region region;
  Moment moment;
  bool writes;
  std::string what;
};

struct Block {
  explicit Block(size_t nbytes) : data(static_cast<char*>(c10::alloc_cpu(nbytes))), nbytes(nbytes) {
    if (nbytes) std::memset(data, kUnwritten, nbytes);
  }
  ~Block() { c10::free_cpu(data); }

  char* const data;
  const int64_t nbytes;
  int lane = 0;  // of the stream that allocated it, and gets it back
  std::set<int> recorded_lanes;
  std::vector<Access> accesses;
};

using SharedBlock = std::shared_ptr<Block>;

struct Heap {
  int64_t allocated = 0, reserved = 0, most_allocated = 0, most_reserved = 0;
  // By a stream's lane, what other streams may still do with memory that it has got back.
  std::map<int, std::map<int, Access>> leftovers;
  std::map<const char*, std::weak_ptr<Block>> pinned;
};

inline Heap& heap = *new Heap;

inline void free_on_device(void* context) {
  std::unique_ptr<SharedBlock> owner(static_cast<SharedBlock*>(context));
  const Block& block = **owner;
  Lock lock;
  heap.allocated -= block.nbytes;
  for (const Access& access : block.accesses) {
    const int lane = access.moment.lane;
    const auto covers = [&](int recorded) { return access.moment.precedes(clock_of(recorded)); };
    if (lane == block.lane || std::ranges::any_of(block.recorded_lanes, covers)) continue;
    const auto [kept, is_new] = heap.leftovers[block.lane].try_emplace(lane, access);
    if (kept->second.moment.tick < access.moment.tick) kept->second = access;
  }
  // After record_stream, torch keeps the memory until the host has seen those streams get here.
  std::vector<Moment> moments;
  for (int lane : block.recorded_lanes) {
    if (lane != block.lane) moments.push_back(launch(lane));
  }
  const auto release = [nbytes = block.nbytes] { heap.reserved -= nbytes; };
  moments.empty() ? release() : void(timeline.deferred.emplace_back(moments, release));
}

inline void free_pinned(void* context) {
  std::unique_ptr<SharedBlock> owner(static_cast<SharedBlock*>(context));
  Lock lock;
  heap.pinned.erase((*owner)->data);
}

struct HostMemory : c10::Allocator {
  void copy_data(void* to, const void* from, size_t nbytes) const override {
    default_copy_data(to, from, nbytes);
  }
};

// It assumes the worst of torch's cache: any new block may be one that its stream has just freed.
struct DeviceAllocator : HostMemory {
  c10::DataPtr allocate(size_t nbytes) override {
    const c10::Device device(c10::kCUDA, current_device);
    auto block = std::make_shared<Block>(nbytes);
    Lock lock;
    const int lane = block->lane = lane_of(current_stream(device));
    const Region whole = Region::whole(nbytes);
    const Moment latest{lane, clock_of(lane)[lane]};
    block->accesses.push_back({whole, latest, true, "work on the memory's earlier owner"});
    for (const auto& [_, access] : heap.leftovers[lane]) {
      if (access.moment.precedes(clock_of(lane))) continue;
      const auto what = access.what + " on a tensor that was freed without record_stream";
      block->accesses.push_back({whole, access.moment, true, what});
    }
    heap.most_allocated = std::max(heap.most_allocated, heap.allocated += nbytes);
    heap.most_reserved = std::max(heap.most_reserved, heap.reserved += nbytes);
    return {block->data, new SharedBlock(block), free_on_device, device};
  }
};

struct PinnedAllocator : HostMemory {
  c10::DataPtr allocate(size_t nbytes) override {
    auto block = std::make_shared<Block>(nbytes);
    Lock lock;
    heap.pinned[block->data] = block;
    return {block->data, new SharedBlock(block), free_pinned, c10::Device(c10::kCPU)};
  }
};

inline DeviceAllocator& device_allocator = *new DeviceAllocator;
inline PinnedAllocator& pinned_allocator = *new PinnedAllocator;

inline SharedBlock block_of(const c10::DataPtr& pointer) {
  const auto* block = pointer.cast_context<SharedBlock>(free_on_device);
  return block ? *block : nullptr;
}

inline SharedBlock pinned_block_at(const void* pointer) {
  Lock lock;
  const auto after = heap.pinned.upper_bound(static_cast<const char*>(pointer));
  const auto block = after == heap.pinned.begin() ? nullptr : std::prev(after)->second.lock();
  return block && pointer < block->data + block->nbytes ? block : nullptr;
}

inline void record_stream(const c10::DataPtr& pointer, c10::Stream stream) {
  Lock lock;
  if (const auto block = block_of(pointer)) block->recorded_lanes.insert(lane_of(stream));
}

// Note an operation's use of a tensor, and raise if another stream's use could run beside it.
inline void touch(const at::Tensor& tensor, Moment moment, bool writes, const std::string& what) {
  const auto block = block_of(tensor.storage().data_ptr());
  if (!block || !tensor.numel()) return;
  const Region region = Region::of(tensor);
  TORCH_CHECK(region.stop <= block->nbytes, what, " uses a tensor whose storage has been freed");
  Lock lock;
  const Clock& known = clock_of(moment.lane);
  for (const Access& earlier : block->accesses) {
    if ((writes || earlier.writes) && !earlier.moment.precedes(known) &&
        region.overlaps(earlier.region)) {
      violate(c10::str("race between streams: ", what, writes ? " writes" : " reads",
                       " a tensor of ", tensor.sizes(), " on ", name_of(moment.lane),
                       ", which has not waited for ", earlier.what, " on ",
                       name_of(earlier.moment.lane)));
    }
  }
  std::erase_if(block->accesses, [&](const Access& earlier) {
    const bool is_covered = region.sizes.empty() && region.start <= earlier.region.start &&
                            earlier.region.stop <= region.stop;
    const bool is_implied = writes || (!earlier.writes && earlier.moment.lane == moment.lane);
    return earlier.moment.precedes(timeline.host) || (is_covered && is_implied);
  });
  block->accesses.push_back({region, moment, writes, what});
}

// A CPU tensor in the same memory. It keeps the bytes alive, but torch's cache gets them back.
inline at::Tensor on_host(const at::Tensor& tensor) {
  c10::DataPtr pointer(
      tensor.storage().mutable_data(), new SharedBlock(block_of(tensor.storage().data_ptr())),
      [](void* block) { delete static_cast<SharedBlock*>(block); }, c10::kCPU);
  c10::Storage storage({}, tensor.storage().nbytes(), std::move(pointer),
                       c10::GetAllocator(c10::kCPU), /*resizable=*/true);
  auto alias = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                     tensor.storage_offset());
  alias._set_conj(tensor.is_conj()), alias._set_neg(tensor.is_neg());
  return alias;
}

}  // namespace strict
