// ebbflow's libcnmem, at CNMeM's default size: it starts with half the device.
#include <cnmem.h>

#include "peer.h"

static void check(cnmemStatus_t status) {
  if (status != CNMEM_STATUS_SUCCESS) give_up(cnmemGetErrorString(status));
}

void peer_init() {
  start_runtime();
  const cnmemDevice_t device{};
  check(cnmemInit(1, &device, CNMEM_FLAGS_DEFAULT));
}

void peer_register(cudaStream_t stream) { check(cnmemRegisterStream(stream)); }

void* peer_alloc(std::uint64_t bytes, cudaStream_t stream) {
  void* address;
  check(cnmemMalloc(&address, bytes, stream));
  return address;
}

void peer_free(void* address, std::uint64_t, cudaStream_t stream) { check(cnmemFree(address, stream)); }

// It never shrinks.
std::uint64_t peer_peak_held() {
  size_t free, total;
  check(cnmemMemGetInfo(&free, &total, nullptr));
  return total;
}
