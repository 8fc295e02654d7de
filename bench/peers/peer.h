// What the harness needs from a peer allocator on GPU 0. Failures end the process.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>

extern "C" {
void peer_init();
void peer_register(cudaStream_t stream);  // optional: called before a stream's first use
void* peer_alloc(std::uint64_t bytes, cudaStream_t stream);
void peer_free(void* address, std::uint64_t bytes, cudaStream_t stream);
std::uint64_t peer_peak_held();
}

[[noreturn]] inline void give_up(const char* reason) {
  std::fprintf(stderr, "%s\n", reason);
  std::exit(1);
}

inline void check(cudaError_t status) {
  if (status != cudaSuccess) give_up(cudaGetErrorString(status));
}

// Starts the runtime, so that doing so is not timed.
inline void start_runtime() {
  check(cudaSetDevice(0));
  check(cudaFree(nullptr));
}
