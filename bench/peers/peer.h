// What the harness needs from a peer allocator on GPU 0. Failures end the process.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>

extern "C" {
void peer_init();
void* peer_alloc(std::uint64_t bytes, cudaStream_t stream);
void peer_free(void* address, std::uint64_t bytes, cudaStream_t stream);
std::uint64_t peer_peak_held();
}

inline void check(cudaError_t status) {
  if (status != cudaSuccess) {
    std::fprintf(stderr, "%s\n", cudaGetErrorString(status));
    std::exit(1);
  }
}

// Starts the runtime, so that doing so is not timed.
inline void start_runtime() {
  check(cudaSetDevice(0));
  check(cudaFree(nullptr));
}
