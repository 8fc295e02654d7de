// The Rust pool, as `crates/ebbflow-py/src/torch.rs` offers it.
#pragma once

#include <c10/cuda/CUDAStream.h>
#include <c10/util/Exception.h>
#include <cuda_runtime_api.h>
#include <pthread.h>

#include <cstddef>
#include <cstdint>

namespace ebbflow {

struct Lease;
struct Arena;
struct Capture;
struct Import;
struct Pinned;

enum Status : int { kOk = 0, kOutOfMemory = 1, kFailed = 2 };

struct Request {
  std::uint32_t device;
  bool lasting;
  cudaStream_t stream;
  std::uint64_t bytes;
  const Arena* arena;
  void* address;
};

struct Figures {
  std::uint64_t held, peak_held, capacity, total;
};

struct Table {
  std::size_t size;
  const char* (*last_error)();
  Status (*alloc)(const Request*, Lease**, void** address);
  void (*free)(Lease*);
  Status (*mark)(Lease*, std::uint32_t device, cudaStream_t, bool lasting);
  Status (*figures)(std::uint32_t device, Figures*);
  Status (*available)(std::uint32_t device, std::uint64_t* bytes);
  Status (*reset_peaks)(std::uint32_t device);
  Status (*trim)();
  Status (*trim_dropped)(std::uint32_t device);
  Status (*set_fraction)(std::uint32_t device, double);
  Status (*fraction)(std::uint32_t device, double*);
  Status (*grant_peer)(std::uint32_t device, std::uint32_t peer);
  Status (*new_arena)(std::uint32_t device, Arena**);
  void (*drop_arena)(Arena*);
  std::uint64_t (*arena_held)(const Arena*);
  Status (*begin_capture)(const Arena*, Capture**);
  void (*end_capture)(Capture*);
  Status (*share)(Lease*, const char** handle, std::size_t* length, std::uint64_t* offset);
  Status (*import)(std::uint32_t device, const char* handle, std::size_t length, Import**, void** address);
  void (*close_import)(Import*);
  Status (*pin)(std::uint32_t device, std::uint64_t bytes, Pinned**, void** address);
  void (*unpin)(Pinned*);
  Status (*hold_pinned)(Pinned*, std::uint32_t device, cudaStream_t, bool lasting);
  Status (*hold_pinned_for_device)(Pinned*, std::uint32_t device);
  std::uint64_t (*pinned_held)();
  Status (*trim_pinned)();
};

inline const Table* table = nullptr;

// Set in a child forked after CUDA started, where any lock may be held by a thread that no longer exists.
inline bool forked = false;

inline void watch_forks() { [[maybe_unused]] static int once = pthread_atfork(nullptr, nullptr, [] { forked = true; }); }

// PyTorch never destroys its own streams. It numbers them 0 or oddly, and external ones by their address.
inline bool is_lasting(c10::cuda::CUDAStream stream) { return stream.id() == 0 || stream.id() % 2 != 0; }

// Clears a failure, which PyTorch would otherwise lay at the door of its next kernel.
inline bool succeeded(cudaError_t status) {
  if (status != cudaSuccess) (void)cudaGetLastError();
  return status == cudaSuccess;
}

// Counts a ruined capture too, and a stream that cannot be asked as not capturing.
inline bool is_capturing(cudaStream_t stream) {
  auto status = cudaStreamCaptureStatusNone;
  return succeeded(cudaStreamIsCapturing(stream, &status)) && status != cudaStreamCaptureStatusNone;
}

inline void check(Status status) {
  TORCH_CHECK_WITH(OutOfMemoryError, status != kOutOfMemory, "CUDA out of memory. ebbflow: ", table->last_error());
  TORCH_CHECK(status == kOk, "ebbflow: ", table->last_error());
}

inline Figures figures_of(int device) {
  Figures figures{};
  check(table->figures(device, &figures));
  return figures;
}

}  // namespace ebbflow
