// The pool's memory in the terms of PyTorch's snapshots.
#pragma once

#include "private_pools.h"

namespace ebbflow {

inline SegmentInfo live_segment(const Block& block) {
  SegmentInfo segment;
  segment.device = block.device;
  segment.address = reinterpret_cast<std::size_t>(block.address);
  segment.total_size = segment.allocated_size = segment.active_size = block.rounded();
  segment.requested_size = block.bytes;
  segment.stream = block.stream;
  segment.is_large = block.is_large();
  segment.owner_private_pool_id = block.pool;
  segment.context_when_allocated = block.context;
  auto& only = segment.blocks.emplace_back();
  only.size = block.rounded();
  only.requested_size = block.bytes;
  only.allocated = only.active = true;
  only.context_when_allocated = block.context;
  return segment;
}

// Free memory can be gathered to any address, so it is shown as one stretch at a made-up one.
inline SegmentInfo cached_segment(c10::DeviceIndex device, MempoolId_t pool, std::size_t address,
                                  std::size_t bytes) {
  SegmentInfo segment;
  segment.device = device;
  segment.address = address;
  segment.total_size = bytes;
  segment.is_large = true;
  segment.owner_private_pool_id = pool;
  segment.blocks.emplace_back().size = bytes;
  return segment;
}

// Adds what a device holds. `blocks` are its live ones, other than those in real segments.
inline void add_segments(DeviceIndex device, const std::vector<Destination>& pools, const std::vector<Block>& blocks,
                         std::vector<SegmentInfo>& segments) {
  std::map<MempoolId_t, std::int64_t> cached;
  cached[{0, 0}] = figures_of(device).held;
  for (const Destination& pool : pools) {
    cached[{0, 0}] -= cached[pool.id] = table->arena_held(pool.arena.get());
    if (pool.segments) pool.segments->describe(segments);
  }
  for (const Block& block : blocks) {
    segments.push_back(live_segment(block));
    cached[cached.count(block.pool) ? block.pool : MempoolId_t{0, 0}] -= block.rounded();
  }
  std::size_t address = 512;
  for (const auto& [pool, bytes] : cached) {
    if (bytes <= 0) continue;
    segments.push_back(cached_segment(device, pool, address, bytes));
    address += bytes;
  }
}

}  // namespace ebbflow
