// The pool's memory in the terms of PyTorch's snapshots.
#pragma once

#include "ledger.h"

namespace ebbflow {

using c10::CachingDeviceAllocator::SegmentInfo;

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
inline SegmentInfo cached_segment(c10::DeviceIndex device, c10::MempoolId_t pool, std::size_t address,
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

}  // namespace ebbflow
