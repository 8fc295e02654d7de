// PyTorch's caching allocator. PYTORCH_ALLOC_CONF chooses its mode.
#include <c10/cuda/CUDACachingAllocator.h>

#include "peer.h"

namespace caching = c10::cuda::CUDACachingAllocator;

void peer_init() {
  start_runtime();
  caching::init(1);
}

void* peer_alloc(std::uint64_t bytes, cudaStream_t stream) { return caching::raw_alloc_with_stream(bytes, stream); }

void peer_free(void* address, std::uint64_t, cudaStream_t) { caching::raw_delete(address); }

std::uint64_t peer_peak_held() { return caching::getDeviceStats(0).reserved_bytes[0].peak; }
