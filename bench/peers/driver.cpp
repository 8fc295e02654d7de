// The driver's own pool, told never to give memory back.
#include "peer.h"

static cudaMemPool_t pool;

void peer_init() {
  start_runtime();
  check(cudaDeviceGetDefaultMemPool(&pool, 0));
  std::uint64_t threshold = UINT64_MAX;
  check(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &threshold));
}

void* peer_alloc(std::uint64_t bytes, cudaStream_t stream) {
  void* address = nullptr;
  check(cudaMallocAsync(&address, bytes, stream));
  return address;
}

void peer_free(void* address, std::uint64_t, cudaStream_t stream) { check(cudaFreeAsync(address, stream)); }

std::uint64_t peer_peak_held() {
  std::uint64_t bytes = 0;
  check(cudaMemPoolGetAttribute(pool, cudaMemPoolAttrReservedMemHigh, &bytes));
  return bytes;
}
