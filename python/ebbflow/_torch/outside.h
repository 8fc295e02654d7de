// Device memory that PyTorch has from outside the pool: segments, and blocks while caching is off.
#pragma once

#include <c10/cuda/CUDAGraphsC10Utils.h>

#include <unordered_set>

#include "history.h"
#include "segment_pool.h"

namespace ebbflow {

// Null if the device has no room.
inline void* driver_alloc(std::size_t bytes) {
  void* address = nullptr;
  cudaError_t status = cudaMalloc(&address, bytes);
  if (status != cudaErrorMemoryAllocation) C10_CUDA_CHECK(status);
  return succeeded(status) ? address : nullptr;
}

// The memory fraction covers the pool and the segments together, so the pool's cap is what the segments leave of it.
class Fractions {
 public:
  double get(DeviceIndex device) {
    std::lock_guard lock(mutex_);
    return of(device).chosen;
  }

  // Blocks the host if the pool has to give memory back, and so does `claim`.
  void set(DeviceIndex device, double fraction) {
    TORCH_CHECK(0 <= fraction && fraction <= 1, "invalid fraction: ", fraction, ". Please set within [0, 1].");
    std::lock_guard lock(mutex_);
    Share& share = of(device);
    share.chosen = fraction;
    check(apply(device, share));
  }

  // Makes room for a segment, and returns whether there is any.
  bool claim(DeviceIndex device, std::size_t bytes) {
    std::lock_guard lock(mutex_);
    Share& share = of(device);
    share.segments += bytes;
    if (share.chosen == 1) return true;
    if (apply(device, share) == kOk && figures_of(device).held + share.segments <= share.allowed()) return true;
    share.segments -= bytes;
    apply(device, share);
    return false;
  }

  void unclaim(DeviceIndex device, std::size_t bytes) {
    std::lock_guard lock(mutex_);
    Share& share = of(device);
    share.segments -= bytes;
    if (share.chosen != 1) apply(device, share);
  }

 private:
  struct Share {
    double chosen = 1, applied = 1;
    std::uint64_t segments = 0, total = 0;

    std::uint64_t allowed() const { return chosen * total; }
  };

  // The allocator settings set the pool's cap directly.
  Share& of(DeviceIndex device) {
    Share& share = shares_[device];
    double cap = 1;
    check(table->fraction(device, &cap));
    if (cap != share.applied) share.chosen = share.applied = cap;
    return share;
  }

  static Status apply(DeviceIndex device, Share& share) {
    double cap = share.chosen;
    if (cap != 1 && share.segments > 0) {
      share.total = figures_of(device).total;
      cap = static_cast<double>(share.allowed() - std::min(share.allowed(), share.segments)) / share.total;
    }
    Status status = table->set_fraction(device, cap);
    table->fraction(device, &share.applied);
    return status;
  }

  std::mutex mutex_;
  std::map<DeviceIndex, Share> shares_;
};

// Gets segments from their allocators and gives them back, with no lock held.
class SegmentSupply {
 public:
  SegmentSupply(Ledger& ledger, History& history, Fractions& fractions)
      : ledger_(ledger), history_(history), fractions_(fractions) {}

  // Places `block` in a new segment. Returns false if there is no memory for one.
  bool grow(SegmentPool& pool, Block& block) {
    Block segment = block;
    segment.bytes = SegmentPool::segment_size(block);
    segment.pool = pool.id;
    if (!fractions_.claim(pool.device, segment.bytes)) return false;
    try {
      // The graph will not repeat the call, and its pool keeps the memory.
      c10::cuda::CUDAStreamCaptureModeGuard relaxed(cudaStreamCaptureModeRelaxed);
      segment.address = pool.source ? pool.source->raw_alloc(segment.bytes) : driver_alloc(segment.bytes);
    } catch (...) {
      fractions_.unclaim(pool.device, segment.bytes);
      throw;
    }
    if (!segment.address) {
      (void)cudaGetLastError();
      fractions_.unclaim(pool.device, segment.bytes);
      return false;
    }
    pool.add(segment, block);
    ledger_.count_segment(pool.device, figures_of(pool.device), segment.bytes);
    history_.announce(TraceEntry::SEGMENT_ALLOC, segment);
    return true;
  }

  // Gives back the wholly free segments, and returns whether there were any. Their allocator may block the host.
  bool shrink(SegmentPool& pool) {
    std::vector<Block> unused = pool.remove_unused();
    for (const Block& segment : unused) {
      c10::cuda::CUDAGuard guard(pool.device);
      history_.announce(TraceEntry::SEGMENT_FREE, segment);
      pool.source ? pool.source->raw_delete(segment.address) : (void)succeeded(cudaFree(segment.address));
      ledger_.count_segment(pool.device, figures_of(pool.device), -static_cast<std::int64_t>(segment.bytes));
      fractions_.unclaim(pool.device, segment.bytes);
    }
    return !unused.empty();
  }

 private:
  Ledger& ledger_;
  History& history_;
  Fractions& fractions_;
};

// With caching off each block is the driver's own, so that its tools see the bounds. No statistic counts these.
class Uncached {
 public:
  // Null if the device has no room.
  void* take(std::size_t bytes) {
    void* address = driver_alloc(bytes);
    std::lock_guard lock(mutex_);
    if (address) blocks_.insert(address);
    return address;
  }

  // Returns whether the block is one of these. Blocks the host until the device's work is done.
  bool give_back(void* address) {
    std::unique_lock lock(mutex_);
    if (!blocks_.erase(address)) return false;
    lock.unlock();
    succeeded(cudaFree(address));
    return true;
  }

 private:
  std::mutex mutex_;
  std::unordered_set<void*> blocks_;
};

}  // namespace ebbflow
