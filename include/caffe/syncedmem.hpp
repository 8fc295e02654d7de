// Caffe's SyncedMemory over ebbflow's synced buffers. It needs C++11 and -lebbflow, and no source file.
//
// In a Caffe tree it follows Caffe::mode() and fails through LOG(FATAL). On its own it pins host memory wherever there
// is a GPU, and throws. With CPU_ONLY it never loads a driver.
#ifndef CAFFE_SYNCEDMEM_HPP_
#define CAFFE_SYNCEDMEM_HPP_

#include <ebbflow.h>

#include <cstdlib>
#include <memory>
#include <stdexcept>

#if __has_include("caffe/common.hpp")
#include "caffe/common.hpp"
#define EBBFLOW_IN_CAFFE
#endif

#ifndef CPU_ONLY
#if __has_include(<cuda_runtime_api.h>)
#include <cuda_runtime_api.h>
#else
typedef struct CUstream_st* cudaStream_t;
#endif
#endif

namespace caffe {
namespace ebbflow_detail {

[[noreturn]] inline void fail(const char* message) {
#if defined(EBBFLOW_IN_CAFFE) && defined(LOG)
  LOG(FATAL) << message;
#endif
  throw std::runtime_error(message);
}

inline void check(ebbflow_status status) {
  if (status != EBBFLOW_OK) fail(ebbflow_last_error());
}

struct Release {
  void operator()(ebbflow_pool* pool) const { ebbflow_pool_release(pool); }
  void operator()(ebbflow_host_pool* pool) const { ebbflow_host_pool_release(pool); }
  void operator()(ebbflow_synced* synced) const { ebbflow_synced_destroy(synced); }
};

template <class T>
using Owned = std::unique_ptr<T, Release>;

inline Owned<ebbflow_host_pool> host_pool(bool pinned) {
  ebbflow_host_pool* pool = nullptr;
  const ebbflow_status status = ebbflow_default_host_pool(pinned, &pool);
  // Where CUDA cannot be used, there is no pinned pool.
  if (!pinned || (status != EBBFLOW_ERROR_UNAVAILABLE && status != EBBFLOW_ERROR_FORKED)) check(status);
  return Owned<ebbflow_host_pool>(pool);
}

// The pinned pool, or null if new host memory is to be plain.
inline Owned<ebbflow_host_pool> pinned_pool_if_wanted() {
#if defined(CPU_ONLY)
  return nullptr;
#elif defined(EBBFLOW_IN_CAFFE)
  return Caffe::mode() == Caffe::GPU ? host_pool(true) : nullptr;
#else
  return host_pool(true);
#endif
}

// Fails only at exit, after a fork or on a lost device, and then memory is better left alone.
inline bool wait_for_current_gpu() {
  ebbflow_pool* pool = nullptr;
  if (ebbflow_default_pool(EBBFLOW_CURRENT_DEVICE, &pool) != EBBFLOW_OK) return false;
  return ebbflow_pool_synchronize(Owned<ebbflow_pool>(pool).get()) == EBBFLOW_OK;
}

}  // namespace ebbflow_detail

// `use_cuda` is set to whether the memory is pinned.
inline void CaffeMallocHost(void** ptr, size_t size, bool* use_cuda) {
  const size_t bytes = size ? size : 1;
  const auto pinned = ebbflow_detail::pinned_pool_if_wanted();
  *use_cuda = pinned != nullptr;
  if (pinned) return ebbflow_detail::check(ebbflow_host_alloc(pinned.get(), bytes, ptr));
  *ptr = std::malloc(bytes);
  if (!*ptr) ebbflow_detail::fail("out of host memory");
}

inline void CaffeMallocHost(void** ptr, size_t size) {
  bool use_cuda;
  CaffeMallocHost(ptr, size, &use_cuda);
}

// The pointer itself says how it was made. Freeing pinned memory waits for the current GPU, as cudaFreeHost does.
inline void CaffeFreeHost(void* ptr) {
  if (!ebbflow_is_default_pinned(ptr)) return std::free(ptr);
  if (ebbflow_detail::wait_for_current_gpu()) ebbflow_host_free(ebbflow_detail::host_pool(true).get(), ptr);
}

inline void CaffeFreeHost(void* ptr, bool /* use_cuda */) { CaffeFreeHost(ptr); }

// Bytes on the host and on one GPU, copied when the stale side is asked for. They start as zero. A side's pointer stays
// valid for the object's life. Work on the GPU's side is taken to be ordered with the legacy default stream.
class SyncedMemory {
 public:
  enum SyncedHead { UNINITIALIZED, HEAD_AT_CPU, HEAD_AT_GPU, SYNCED };

  SyncedMemory() {}
  explicit SyncedMemory(size_t size) : size_(size) {}
  SyncedMemory(const SyncedMemory&) = delete;
  SyncedMemory& operator=(const SyncedMemory&) = delete;

  ~SyncedMemory() {
    // The caller may have queued copies from either side on any stream, and may free adopted memory next.
    if (gpu_) {
      ebbflow_pool_synchronize(gpu_.get());
    } else if (is_pinned_) {
      ebbflow_detail::wait_for_current_gpu();
    }
  }

  const void* cpu_data() {
    if (head_ == UNINITIALIZED || head_ == HEAD_AT_GPU) {
      cpu_ptr_ = open_host(EBBFLOW_READ);
      head_ = head_ == UNINITIALIZED ? HEAD_AT_CPU : SYNCED;
    }
    return cpu_ptr_;
  }

  void* mutable_cpu_data() {
    if (head_ != HEAD_AT_CPU) {
      note_gpu_work();
      cpu_ptr_ = open_host(EBBFLOW_WRITE);
      move_head(HEAD_AT_CPU);
    }
    return cpu_ptr_;
  }

  // `data` has size() bytes, and stays the caller's.
  void set_cpu_data(void* data) {
    require(data != nullptr, "set_cpu_data was given a null pointer");
    note_gpu_work();
    if (size_ > 0) {
      // A push may still be reading the memory that this replaces.
      if (is_pushed_) check(ebbflow_synced_synchronize(synced()));
      check(ebbflow_synced_adopt_host(synced(), data, size_));
    }
    cpu_ptr_ = data;
    move_head(HEAD_AT_CPU);
  }

  const void* gpu_data() {
    if (head_ == UNINITIALIZED || head_ == HEAD_AT_CPU) {
      gpu_ptr_ = open_device_and_wait(EBBFLOW_READ);
      head_ = head_ == UNINITIALIZED ? HEAD_AT_GPU : SYNCED;
    } else if (is_pushed_) {
      open_device(EBBFLOW_READ, nullptr);
    }
    return gpu_ptr_;
  }

  void* mutable_gpu_data() {
    if (head_ != HEAD_AT_GPU) {
      gpu_ptr_ = head_ == SYNCED ? open_device(EBBFLOW_WRITE, nullptr) : open_device_and_wait(EBBFLOW_WRITE);
      move_head(HEAD_AT_GPU);
    }
    return gpu_ptr_;
  }

  // `data` has size() bytes, and stays the caller's.
  void set_gpu_data(void* data) {
    require(data != nullptr, "set_gpu_data was given a null pointer");
    ebbflow_pool* pool = gpu();
    if (size_ > 0) {
      if (is_pushed_) check(ebbflow_synced_synchronize(synced()));
      check(ebbflow_synced_adopt_device(synced(), data, size_, pool, nullptr));
    }
    gpu_ptr_ = data;
    move_head(HEAD_AT_GPU);
  }

#ifndef CPU_ONLY
  // Queues the upload on `stream` and returns. The head must be at the CPU. Later accessors are ordered after it.
  void async_gpu_push(const cudaStream_t& stream) {
    require(head_ == HEAD_AT_CPU, "async_gpu_push needs the head at the CPU");
    gpu_ptr_ = open_device(EBBFLOW_READ, stream);
    head_ = SYNCED;
    is_pushed_ = true;
  }
#endif

  SyncedHead head() const { return head_; }
  size_t size() const { return size_; }

 private:
  static void check(ebbflow_status status) { ebbflow_detail::check(status); }

  static void require(bool condition, const char* message) {
    if (!condition) ebbflow_detail::fail(message);
  }

  // Made at first use, since the mode then decides whether the host's side is pinned.
  ebbflow_synced* synced() {
    if (!synced_) {
      auto pool = ebbflow_detail::pinned_pool_if_wanted();
      is_pinned_ = pool != nullptr;
      if (!pool) pool = ebbflow_detail::host_pool(false);
      ebbflow_synced* made = nullptr;
      check(ebbflow_synced_create(pool.get(), size_, &made));
      synced_.reset(made);
      check(ebbflow_synced_anchor(made));
    }
    return synced_.get();
  }

  // The GPU that was current at first use.
  ebbflow_pool* gpu() {
#ifdef CPU_ONLY
    ebbflow_detail::fail("a CPU_ONLY build cannot use the GPU");
#else
    if (!gpu_) {
      ebbflow_pool* pool = nullptr;
      check(ebbflow_default_pool(EBBFLOW_CURRENT_DEVICE, &pool));
      gpu_.reset(pool);
    }
    return gpu_.get();
#endif
  }

  // Guards close at once. A later download still follows the caller's kernels, since it is queued behind them.
  void* open_host(int access) {
    // An empty buffer has a pointer too, as malloc gives one.
    if (size_ == 0) return cpu_ptr_ ? cpu_ptr_ : this;
    ebbflow_guard* guard = nullptr;
    void* pointer = nullptr;
    check(ebbflow_synced_open_host(synced(), access, 0, size_, &guard, &pointer));
    ebbflow_guard_close(guard);
    return pointer;
  }

  void* open_device(int access, ebbflow_stream stream) {
    ebbflow_pool* pool = gpu();
    if (size_ == 0) return gpu_ptr_;
    ebbflow_guard* guard = nullptr;
    void* pointer = nullptr;
    check(ebbflow_synced_open_device(synced(), access, 0, size_, pool, stream, &guard, &pointer));
    ebbflow_guard_close(guard);
    return pointer;
  }

  // Like cudaMemcpy: afterwards any stream may use the GPU's side, and the host may write to its own.
  void* open_device_and_wait(int access) {
    void* pointer = open_device(access, nullptr);
    check(ebbflow_stream_synchronize(gpu(), nullptr));
    return pointer;
  }

  // Makes a later push, on any stream, wait for the kernels that may still be using the GPU's side.
  void note_gpu_work() {
    if (head_ == SYNCED || head_ == HEAD_AT_GPU) open_device(EBBFLOW_READ, nullptr);
  }

  void move_head(SyncedHead head) {
    head_ = head;
    is_pushed_ = false;
  }

  ebbflow_detail::Owned<ebbflow_synced> synced_;
  ebbflow_detail::Owned<ebbflow_pool> gpu_;
  void* cpu_ptr_ = nullptr;
  void* gpu_ptr_ = nullptr;
  size_t size_ = 0;
  SyncedHead head_ = UNINITIALIZED;
  bool is_pinned_ = false;
  bool is_pushed_ = false;
};

}  // namespace caffe

#endif
