// RMM's containers on ebbflow's resource, under a limit of 64 MiB.
#include <ebbflow_rmm.hpp>
#include <rmm/cuda_stream.hpp>
#include <rmm/device_buffer.hpp>
#include <rmm/mr/per_device_resource.hpp>
#include <vector>

#include "../check.h"

constexpr size_t BYTES = 24 * MIB;

static __global__ void fill(void* memory, unsigned char byte, long long delay) {
  for (const long long start = clock64(); clock64() - start < delay;) {
  }
  for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < BYTES; i += gridDim.x * blockDim.x) {
    static_cast<unsigned char*>(memory)[i] = byte;
  }
}

static bool has(const void* memory, unsigned char byte) {
  std::vector<unsigned char> copy(BYTES);
  OK(cudaDeviceSynchronize());
  OK(cudaMemcpy(copy.data(), memory, BYTES, cudaMemcpyDefault));
  return all_are(copy.data(), BYTES, byte);
}

int main() {
  OK(cudaFree(nullptr));
  ebbflow::rmm_resource resource;
  rmm::mr::set_current_device_resource(resource);
  rmm::cuda_stream slow(rmm::cuda_stream::flags::non_blocking), quick(rmm::cuda_stream::flags::non_blocking);
  {
    // With this held, each later buffer has to take the memory of the one before.
    rmm::device_buffer ballast(BYTES, quick);
    {
      rmm::device_buffer early(BYTES, slow);
      fill<<<64, 256, 0, slow.value()>>>(early.data(), 1, 100000000);
    }
    rmm::device_buffer late(BYTES, quick);
    fill<<<64, 256, 0, quick.value()>>>(late.data(), 2, 0);
    CHECK(has(late.data(), 2) && resource.pool().stats().live_bytes == 2 * BYTES);
    bool ran_out = false;
    try {
      rmm::device_buffer third(BYTES, quick);
    } catch (const rmm::out_of_memory&) {
      ran_out = true;
    }
    CHECK(ran_out);
  }
  void* aligned = resource.allocate_sync(BYTES, 4096);
  CHECK(reinterpret_cast<size_t>(aligned) % 4096 == 0);
  fill<<<64, 256, 0, slow.value()>>>(aligned, 3, 20000000);
  resource.deallocate_sync(aligned, BYTES, 4096);
  OK(cudaStreamQuery(slow.value()));
  CHECK(resource.pool().stats().live_bytes == 0 && resource == ebbflow::rmm_resource());
  rmm::mr::reset_current_device_resource();
}
