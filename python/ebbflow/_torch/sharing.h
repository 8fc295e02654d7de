// Tensors between processes. Pages travel as the pool's handles, and whatever `cudaMalloc` gave as CUDA's.
#pragma once

#include <c10/cuda/CUDAGuard.h>
#include <dlfcn.h>

#include <cstring>

#include "ledger.h"

namespace ebbflow {

inline std::optional<caching::ShareableHandle> share_pages(Lease* lease) {
  const char* handle = nullptr;
  std::size_t length = 0;
  std::uint64_t offset = 0;
  if (table->share(lease, &handle, &length, &offset) != kOk) return std::nullopt;
  return caching::ShareableHandle{static_cast<std::ptrdiff_t>(offset), std::string(handle, length)};
}

// CUDA's handle stands for the whole allocation that `address` is in.
inline std::optional<caching::ShareableHandle> share_allocation(void* address) {
  // The runtime cannot say where an allocation starts.
  static void* driver = dlopen("libcuda.so.1", RTLD_LAZY);
  using RangeOf = int (*)(char**, std::size_t*, void*);
  static auto range_of = reinterpret_cast<RangeOf>(dlsym(driver, "cuMemGetAddressRange_v2"));
  cudaIpcMemHandle_t handle;
  char* start = nullptr;
  std::size_t size = 0;
  // The runtime's call comes first, since it makes a context current.
  if (!succeeded(cudaIpcGetMemHandle(&handle, address)) || !range_of || range_of(&start, &size, address) != 0 ||
      !succeeded(cudaIpcGetMemHandle(&handle, start))) {
    return std::nullopt;
  }
  return caching::ShareableHandle{static_cast<char*>(address) - start, std::string(handle.reserved, sizeof handle)};
}

// Null if the handle is neither kind. Blocks the host until the sender has answered.
inline std::shared_ptr<void> receive(DeviceIndex device, const std::string& handle) {
  void* address = nullptr;
  if (handle.starts_with("ebbflow:")) {
    Import* import = nullptr;
    check(table->import(device, handle.data(), handle.size(), &import, &address));
    return {address, [import](void*) { forked ? void() : table->close_import(import); }};
  }
  cudaIpcMemHandle_t raw;
  if (handle.size() != sizeof raw) return nullptr;
  std::memcpy(&raw, handle.data(), sizeof raw);
  // The driver counts the openings of one allocation.
  C10_CUDA_CHECK(cudaIpcOpenMemHandle(&address, raw, cudaIpcMemLazyEnablePeerAccess));
  return {address, [device](void* opened) {
            if (forked) return;
            c10::cuda::CUDAGuard guard(device);
            succeeded(cudaIpcCloseMemHandle(opened));
          }};
}

}  // namespace ebbflow
