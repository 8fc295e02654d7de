// PyTorch's private pools, for graphs and `MemPool`. Each is a frozen arena, or else has segments of its own.
#pragma once

#include <c10/cuda/CUDAStream.h>

#include <algorithm>
#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "segment_pool.h"

namespace ebbflow {

// Where an allocation goes: to the segments if there are any, else to the arena, else to the main pool.
struct Destination {
  MempoolId_t id{0, 0};
  std::shared_ptr<Arena> arena;
  std::shared_ptr<SegmentPool> segments;
};

class PrivatePools {
 public:
  using Filter = std::function<bool(cudaStream_t)>;

  // Even a pool with a `source` has an arena, through which its captures are announced.
  void retain(c10::DeviceIndex device, MempoolId_t id, std::shared_ptr<caching::CUDAAllocator> source = nullptr) {
    std::lock_guard lock(mutex_);
    if (!pools_.count({device, id})) {
      Arena* arena = nullptr;
      check(table->new_arena(device, &arena));
      Pool& pool = pools_[{device, id}];
      pool.arena.reset(arena, table->drop_arena);
      if (source) pool.segments = std::make_shared<SegmentPool>(device, id, std::move(source));
    }
    pools_.at({device, id}).uses += 1;
  }

  // Returns whether that was the last use of an arena with memory in it.
  bool release(c10::DeviceIndex device, MempoolId_t id) {
    std::shared_ptr<Arena> last;  // dropped after unlocking
    std::lock_guard lock(mutex_);
    Pool& pool = find(device, id);
    if (--pool.uses > 0) return false;
    last = std::move(pool.arena);
    if (pool.segments) dropped_.push_back(std::move(pool.segments));
    pools_.erase({device, id});
    return table->arena_held(last.get()) > 0;
  }

  // Each block then starts an allocation of the driver's, which no block of an arena does.
  void stop_splitting(c10::DeviceIndex device, MempoolId_t id) {
    std::lock_guard lock(mutex_);
    auto& segments = find(device, id).segments;
    if (!segments) segments = std::make_shared<SegmentPool>(device, id, nullptr);
    segments->splits = false;
  }

  // The pools that nobody uses any more and that still have segments.
  std::vector<std::shared_ptr<SegmentPool>> dropped() {
    std::vector<std::shared_ptr<SegmentPool>> before;  // an allocator's destructor runs after unlocking
    std::lock_guard lock(mutex_);
    before = dropped_;
    std::erase_if(dropped_, [](const auto& pool) { return pool->is_empty(); });
    return dropped_;
  }

  // Runs `action`, which must not block, unless a capture is under way. None begins meanwhile. Returns whether it ran.
  template <typename Action>
  bool unless_capturing(Action action) {
    std::lock_guard lock(mutex_);
    if (std::any_of(routes_.begin(), routes_.end(), [](const Route& route) { return !!route.capture; })) return false;
    action();
    return true;
  }

  int uses(c10::DeviceIndex device, MempoolId_t id) {
    std::lock_guard lock(mutex_);
    auto found = pools_.find({device, id});
    return found == pools_.end() ? 0 : found->second.uses;
  }

  Destination named(c10::DeviceIndex device, MempoolId_t id) {
    std::lock_guard lock(mutex_);
    const Pool& pool = find(device, id);
    return {id, pool.arena, pool.segments};
  }

  void set_spare(c10::DeviceIndex device, MempoolId_t id, bool spare) {
    std::lock_guard lock(mutex_);
    if (spare || pools_.count({device, id})) find(device, id).spare = spare;
  }

  // A device's pools, or only those that may be used when memory runs out.
  std::vector<Destination> all(c10::DeviceIndex device, bool only_spare) {
    std::lock_guard lock(mutex_);
    std::vector<Destination> found;
    for (const auto& [key, pool] : pools_) {
      if (key.first != device || (only_spare && !pool.spare)) continue;
      found.push_back({key.second, pool.arena, pool.segments});
    }
    return found;
  }

  void begin(c10::DeviceIndex device, MempoolId_t id, Filter filter) {
    forget_failed_captures();
    retain(device, id);
    Route route{device, named(device, id), std::move(filter), nullptr, c10::cuda::getCurrentCUDAStream(device),
                std::this_thread::get_id()};
    // A graph's filter accepts nothing until its capture has begun, and that is how it is told from the others.
    // After a conditional node, PyTorch routes a capture that is under way anew.
    if (!route.filter(route.stream) || is_capturing(route.stream)) {
      Capture* capture = nullptr;
      Status status = table->begin_capture(route.destination.arena.get(), &capture);
      if (status != kOk) release(device, id);
      check(status);
      route.capture.reset(capture, table->end_capture);
    }
    std::lock_guard lock(mutex_);
    routes_.push_back(std::move(route));
    routed_ = true;
  }

  void end(c10::DeviceIndex device, MempoolId_t id) {
    auto is_it = [&](const Route& route) { return route.device == device && route.destination.id == id; };
    // Several threads may be routed to one pool, and each ends its own route.
    auto is_ours = [&](const Route& route) { return is_it(route) && route.thread == std::this_thread::get_id(); };
    bool ended = remove_latest(is_ours) || remove_latest(is_it);
    // A late end of a failed capture may come from a destructor, which must not throw.
    TORCH_CHECK(ended || forgot_any_, "endAllocatePool: not currently recording to mempool_id");
  }

  // PyTorch never ends the route of a capture that failed, and its filter then points at a dead graph.
  void forget_failed_captures() {
    auto has_failed = [](const Route& route) {
      auto status = cudaStreamCaptureStatusActive;
      return route.capture && route.thread == std::this_thread::get_id() &&
             cudaStreamIsCapturing(route.stream, &status) == cudaSuccess && status == cudaStreamCaptureStatusNone;
    };
    while (routed_ && remove_latest(has_failed)) forgot_any_ = true;
  }

  Destination route(c10::DeviceIndex device, cudaStream_t stream) {
    if (!routed_.load(std::memory_order_acquire)) return {};
    std::lock_guard lock(mutex_);
    for (auto route = routes_.rbegin(); route != routes_.rend(); ++route) {
      if (route->device == device && route->filter(stream)) return route->destination;
    }
    return {};
  }

 private:
  struct Pool {
    std::shared_ptr<Arena> arena;
    std::shared_ptr<SegmentPool> segments;
    int uses = 0;
    bool spare = false;
  };

  struct Route {
    c10::DeviceIndex device;
    Destination destination;
    Filter filter;
    std::shared_ptr<Capture> capture;
    cudaStream_t stream;
    std::thread::id thread;
  };

  Pool& find(c10::DeviceIndex device, MempoolId_t id) {
    auto found = pools_.find({device, id});
    TORCH_CHECK(found != pools_.end(), "ebbflow: no memory pool (", id.first, ", ", id.second, ") is in use");
    return found->second;
  }

  template <typename Predicate>
  bool remove_latest(Predicate matches) {
    std::vector<Route> removed;  // dropped after unlocking
    std::lock_guard lock(mutex_);
    auto found = std::find_if(routes_.rbegin(), routes_.rend(), matches);
    if (found == routes_.rend()) return false;
    removed.push_back(std::move(*found));
    routes_.erase(std::next(found).base());
    routed_ = !routes_.empty();
    return true;
  }

  std::mutex mutex_;
  std::map<std::pair<c10::DeviceIndex, MempoolId_t>, Pool> pools_;
  std::vector<std::shared_ptr<SegmentPool>> dropped_;
  std::vector<Route> routes_;
  std::atomic<bool> routed_{false};
  std::atomic<bool> forgot_any_{false};
};

}  // namespace ebbflow
