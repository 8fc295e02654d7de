// Owning C++11 types over ebbflow.h. Failures throw, and each call blocks as the C call beneath it does.
// Link with -lebbflow.
#ifndef EBBFLOW_HPP
#define EBBFLOW_HPP

#include <ebbflow.h>

#include <cstddef>
#include <cstdint>
#include <new>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>

// Newer versions of Thrust refuse older C++, so there it has to be included first.
#if defined(__CUDACC__) && (__cplusplus >= 201703L || defined(THRUST_VERSION))
#if __has_include(<thrust/device_malloc_allocator.h>)
#include <thrust/device_malloc_allocator.h>
#define EBBFLOW_HAS_THRUST
#endif
#endif

namespace ebbflow {

// Any failure but a lack of memory.
class error : public std::runtime_error {
 public:
  error(ebbflow_status status, const std::string& message) : std::runtime_error(message), status_(status) {}
  ebbflow_status status() const noexcept { return status_; }

 private:
  ebbflow_status status_;
};

// A request that is too large, or that there is no room for.
class out_of_memory : public std::bad_alloc {
 public:
  explicit out_of_memory(const char* message) : message_(message) {}
  const char* what() const noexcept override { return message_.what(); }

 private:
  std::runtime_error message_;  // copying it cannot throw
};

// Turns the status of a C call into an exception.
inline void check(ebbflow_status status) {
  if (status == EBBFLOW_ERROR_OUT_OF_MEMORY || status == EBBFLOW_ERROR_TOO_LARGE) {
    throw out_of_memory(ebbflow_last_error());
  }
  if (status != EBBFLOW_OK) throw error(status, ebbflow_last_error());
}

// A counted reference to a pool. It converts to ebbflow_pool*, so every C call takes it.
class pool {
 public:
  // See ebbflow_pool_create.
  explicit pool(const char* device, const char* settings = nullptr) {
    check(ebbflow_pool_create(device, settings, &handle_));
  }
  // Shares a pool that was made through the C interface.
  pool(ebbflow_pool* handle) noexcept : handle_(handle) { ebbflow_pool_retain(handle_); }
  pool(const pool& other) noexcept : pool(other.handle_) {}
  pool& operator=(pool other) noexcept {
    std::swap(handle_, other.handle_);
    return *this;
  }
  ~pool() { ebbflow_pool_release(handle_); }

  // The process's own pool for a GPU.
  static pool of_gpu(int gpu = EBBFLOW_CURRENT_DEVICE) {
    pool result(static_cast<ebbflow_pool*>(nullptr));
    check(ebbflow_default_pool(gpu, &result.handle_));
    return result;
  }

  operator ebbflow_pool*() const noexcept { return handle_; }

  ebbflow_stats stats() const {
    ebbflow_stats result;
    check(ebbflow_pool_stats(handle_, &result, sizeof result));
    return result;
  }

 private:
  ebbflow_pool* handle_ = nullptr;
};

// Allocates in the order of one stream, which must outlive the memory. thrust::cuda::par takes it for temporaries.
template <class T>
class allocator {
 public:
  using value_type = T;
  using propagate_on_container_move_assignment = std::true_type;
  using propagate_on_container_swap = std::true_type;

  allocator() : allocator(ebbflow::pool::of_gpu()) {}
  explicit allocator(ebbflow::pool pool, ebbflow_stream stream = nullptr) noexcept : pool_(pool), stream_(stream) {}
  template <class U>
  allocator(const allocator<U>& other) noexcept : allocator(other.pool(), other.stream()) {}

  T* allocate(std::size_t count) const {
    if (count > SIZE_MAX / sizeof(T)) throw out_of_memory("the number of bytes does not fit in a size_t");
    const std::size_t bytes = count * sizeof(T);
    void* memory = nullptr;
    check(alignof(T) <= 256 ? ebbflow_alloc(pool_, bytes, stream_, &memory)
                            : ebbflow_alloc_aligned(pool_, bytes, alignof(T), stream_, &memory));
    return static_cast<T*>(memory);
  }

  // Destructors call this, so a failure goes no further than ebbflow_last_error.
  void deallocate(T* values, std::size_t) const noexcept {
    if (values) ebbflow_free(pool_, values, stream_);
  }

  const ebbflow::pool& pool() const noexcept { return pool_; }
  ebbflow_stream stream() const noexcept { return stream_; }

 private:
  ebbflow::pool pool_;
  ebbflow_stream stream_;
};

template <class T, class U>
bool operator==(const allocator<T>& a, const allocator<U>& b) noexcept {
  return static_cast<ebbflow_pool*>(a.pool()) == static_cast<ebbflow_pool*>(b.pool()) && a.stream() == b.stream();
}

template <class T, class U>
bool operator!=(const allocator<T>& a, const allocator<U>& b) noexcept {
  return !(a == b);
}

// Uninitialised values, freed in the order of their stream, which must outlive them. It keeps its pool alive.
template <class T>
class buffer {
  static_assert(std::is_trivially_copyable<T>::value, "a buffer runs no constructors or destructors");

 public:
  buffer() noexcept : source_(static_cast<ebbflow_pool*>(nullptr)) {}
  buffer(ebbflow::pool pool, std::size_t count, ebbflow_stream stream = nullptr)
      : source_(pool, stream), data_(source_.allocate(count)), size_(count) {}
  buffer(buffer&& other) noexcept : buffer() { swap(other); }
  buffer& operator=(buffer&& other) noexcept {
    buffer(std::move(other)).swap(*this);
    return *this;
  }
  ~buffer() { source_.deallocate(data_, size_); }

  T* data() noexcept { return data_; }
  const T* data() const noexcept { return data_; }
  std::size_t size() const noexcept { return size_; }
  std::size_t size_bytes() const noexcept { return size_ * sizeof(T); }
  bool empty() const noexcept { return size_ == 0; }
  ebbflow_stream stream() const noexcept { return source_.stream(); }

  // Queues setting every value, which has 1, 2, 4 or 8 bytes.
  void fill(const T& value) {
    if (data_) check(ebbflow_fill(source_.pool(), data_, size_, &value, sizeof value, stream()));
  }

  // Makes the free wait for `other` too.
  void mark_used_on(ebbflow_stream other) {
    if (data_) check(ebbflow_mark_used_on(source_.pool(), data_, other));
  }

  void swap(buffer& other) noexcept {
    std::swap(source_, other.source_);
    std::swap(data_, other.data_);
    std::swap(size_, other.size_);
  }

 private:
  allocator<T> source_;
  T* data_ = nullptr;
  std::size_t size_ = 0;
};

#ifdef EBBFLOW_HAS_THRUST
// For thrust::device_vector. It allocates on the default stream, where Thrust fills and copies vectors, and frees after
// the work on `stream` as well.
template <class T>
class thrust_allocator : public thrust::device_malloc_allocator<T> {
 public:
  template <class U>
  struct rebind {
    using other = thrust_allocator<U>;
  };
  using propagate_on_container_move_assignment = std::true_type;
  using propagate_on_container_swap = std::true_type;
  using is_always_equal = std::false_type;

  __host__ thrust_allocator() {}
  __host__ explicit thrust_allocator(ebbflow::pool pool, ebbflow_stream stream = nullptr) : source_(pool, stream) {}
  template <class U>
  __host__ thrust_allocator(const thrust_allocator<U>& other) : source_(other.source()) {}

  __host__ thrust::device_ptr<T> allocate(std::size_t count) {
    return thrust::device_ptr<T>(allocator<T>(source_.pool()).allocate(count));
  }
  __host__ void deallocate(thrust::device_ptr<T> values, std::size_t count) noexcept {
    source_.deallocate(values.get(), count);
  }

  const allocator<T>& source() const noexcept { return source_; }
  bool operator==(const thrust_allocator& other) const noexcept { return source_ == other.source_; }
  bool operator!=(const thrust_allocator& other) const noexcept { return source_ != other.source_; }

 private:
  allocator<T> source_;
};
#endif

}  // namespace ebbflow

#endif
