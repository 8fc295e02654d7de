// Thrust's vectors and temporaries from a pool.
#include <ebbflow.hpp>
#include <thrust/device_vector.h>
#include <thrust/execution_policy.h>
#include <thrust/sort.h>

#include <algorithm>
#include <random>
#include <vector>

#include "../check.h"

using Vector = thrust::device_vector<unsigned, ebbflow::thrust_allocator<unsigned>>;

int main() {
  std::vector<unsigned> keys(1 << 21), seen(keys.size());
  std::generate(keys.begin(), keys.end(), std::mt19937(1));
  std::vector<unsigned> sorted = keys;
  std::sort(sorted.begin(), sorted.end());
  const size_t bytes = keys.size() * sizeof(unsigned);

  ebbflow::pool pool("cuda", "limit=256MiB");
  cudaStream_t stream;
  OK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  OK(ebbflow_stream_register(pool, stream));
  {
    ebbflow::buffer<unsigned> values(pool, keys.size(), stream);
    ebbflow::allocator<char> temporaries(pool, stream);
    OK(cudaMemcpyAsync(values.data(), keys.data(), bytes, cudaMemcpyDefault, stream));
    thrust::sort(thrust::cuda::par_nosync(temporaries).on(stream), values.data(), values.data() + values.size());
    OK(cudaMemcpyAsync(seen.data(), values.data(), bytes, cudaMemcpyDefault, stream));
    OK(cudaStreamSynchronize(stream));
    CHECK(seen == sorted && pool.stats().allocations > 1 && pool.stats().live_bytes == bytes);
  }
  OK(ebbflow_stream_unregister(pool, stream));
  OK(cudaStreamDestroy(stream));

  // A vector that is moved into takes the other's pool with it.
  Vector vector(10);
  CHECK(ebbflow::pool::of_gpu().stats().live_bytes == 10 * sizeof(unsigned));
  vector = Vector(keys.begin(), keys.end(), ebbflow::thrust_allocator<unsigned>(pool));
  CHECK(ebbflow::pool::of_gpu().stats().live_bytes == 0 && pool.stats().live_bytes == bytes);
  vector.push_back(0xFFFFFFFF);
  thrust::sort(thrust::cuda::par(ebbflow::allocator<char>(pool)), vector.begin(), vector.end());
  thrust::copy(vector.begin(), vector.end() - 1, seen.begin());
  CHECK(seen == sorted);
  try {
    vector.resize(1 << 28);
  } catch (const std::bad_alloc&) {
    return vector.size() != keys.size() + 1;
  }
  return 1;
}
