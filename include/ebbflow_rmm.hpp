// A memory resource for RMM 26.06 and later, and so for cuDF and cuML. Link with -lebbflow -lrmm.
//   rmm::mr::set_current_device_resource(ebbflow::rmm_resource{});
#ifndef EBBFLOW_RMM_HPP
#define EBBFLOW_RMM_HPP

#include <cuda/memory_resource>
#include <cuda/stream>
#include <ebbflow.hpp>
#include <rmm/aligned.hpp>
#include <rmm/error.hpp>

namespace ebbflow {

// Running out throws rmm::out_of_memory, which is what makes cuDF spill. Other failures throw ebbflow::error.
// Streams need no registering. Each call blocks as the C call beneath it does, and a _sync one also as it says.
class rmm_resource {
 public:
  // Uses the process's own pool for the current GPU.
  rmm_resource() : pool_(ebbflow::pool::of_gpu()) {}
  explicit rmm_resource(ebbflow::pool pool) noexcept : pool_(pool) {}
  // Spelled out, or nvcc would compile them for the device too.
  rmm_resource(const rmm_resource& other) noexcept : pool_(other.pool_) {}
  rmm_resource& operator=(const rmm_resource& other) noexcept {
    pool_ = other.pool_;
    return *this;
  }
  ~rmm_resource() {}

  void* allocate(cuda::stream_ref stream, std::size_t bytes, std::size_t alignment = rmm::CUDA_ALLOCATION_ALIGNMENT) {
    void* memory = nullptr;
    const ebbflow_status status = alignment <= rmm::CUDA_ALLOCATION_ALIGNMENT
                                      ? ebbflow_alloc(pool_, bytes, handle(stream), &memory)
                                      : ebbflow_alloc_aligned(pool_, bytes, alignment, handle(stream), &memory);
    try {
      check(status);
    } catch (const out_of_memory& cause) {
      throw rmm::out_of_memory(cause.what());
    }
    return memory;
  }

  // Destructors call this, so a failure goes no further than ebbflow_last_error.
  void deallocate(cuda::stream_ref stream, void* memory, std::size_t, std::size_t = 0) noexcept {
    if (memory) ebbflow_free(pool_, memory, handle(stream));
  }

  // Waits for the legacy stream, after which any stream may use the memory.
  void* allocate_sync(std::size_t bytes, std::size_t alignment = rmm::CUDA_ALLOCATION_ALIGNMENT) {
    const cuda::stream_ref stream{cudaStreamLegacy};
    void* memory = allocate(stream, bytes, alignment);
    try {
      check(ebbflow_stream_synchronize(pool_, nullptr));
    } catch (...) {
      deallocate(stream, memory, bytes);
      throw;
    }
    return memory;
  }

  // Waits for the device, as RMM's default resource does.
  void deallocate_sync(void* memory, std::size_t bytes, std::size_t = 0) noexcept {
    if (memory) ebbflow_pool_synchronize(pool_);
    deallocate(cuda::stream_ref{cudaStreamLegacy}, memory, bytes);
  }

  const ebbflow::pool& pool() const noexcept { return pool_; }

  bool operator==(const rmm_resource& other) const noexcept {
    return static_cast<ebbflow_pool*>(pool_) == static_cast<ebbflow_pool*>(other.pool_);
  }
  bool operator!=(const rmm_resource& other) const noexcept { return !(*this == other); }
  friend void get_property(const rmm_resource&, cuda::mr::device_accessible) noexcept {}

 private:
  // To ebbflow.h the null stream is always the legacy one.
  static ebbflow_stream handle(cuda::stream_ref stream) noexcept {
#ifdef CUDA_API_PER_THREAD_DEFAULT_STREAM
    if (!stream.get()) return cudaStreamPerThread;
#endif
    return stream.get() == cudaStreamLegacy ? nullptr : stream.get();
  }

  ebbflow::pool pool_;
};

static_assert(cuda::mr::resource_with<rmm_resource, cuda::mr::device_accessible>);

}  // namespace ebbflow

#endif
