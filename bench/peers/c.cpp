// ebbflow through its shared C library, on registered streams.
#include <ebbflow.h>

#include "peer.h"

static ebbflow_pool* pool;

static void check(ebbflow_status status) {
  if (status != EBBFLOW_OK) give_up(ebbflow_last_error());
}

void peer_init() {
  start_runtime();
  check(ebbflow_pool_create("cuda:0", nullptr, &pool));
}

void peer_register(cudaStream_t stream) { check(ebbflow_stream_register(pool, stream)); }

void* peer_alloc(std::uint64_t bytes, cudaStream_t stream) {
  void* address;
  check(ebbflow_alloc(pool, bytes, stream, &address));
  return address;
}

void peer_free(void* address, std::uint64_t, cudaStream_t stream) { check(ebbflow_free(pool, address, stream)); }

std::uint64_t peer_peak_held() {
  ebbflow_stats stats;
  check(ebbflow_pool_stats(pool, &stats, sizeof stats));
  return stats.peak_held_bytes;
}
