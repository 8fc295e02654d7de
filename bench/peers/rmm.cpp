// RMM's pool over cudaMalloc, starting empty.
#include <rmm/mr/cuda_memory_resource.hpp>
#include <rmm/mr/pool_memory_resource.hpp>

#include "peer.h"

static rmm::mr::pool_memory_resource* pool;

void peer_init() {
  start_runtime();
  pool = new rmm::mr::pool_memory_resource(rmm::mr::cuda_memory_resource{}, 0);
}

void* peer_alloc(std::uint64_t bytes, cudaStream_t stream) {
  return pool->allocate(cuda::stream_ref{stream}, bytes, rmm::CUDA_ALLOCATION_ALIGNMENT);
}

void peer_free(void* address, std::uint64_t bytes, cudaStream_t stream) {
  pool->deallocate(cuda::stream_ref{stream}, address, bytes, rmm::CUDA_ALLOCATION_ALIGNMENT);
}

// The pool never shrinks.
std::uint64_t peer_peak_held() { return pool->pool_size(); }
