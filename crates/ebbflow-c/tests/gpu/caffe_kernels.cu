// Gradient descent as Caffe runs it: a thread prefetches batches, and kernels use pointers that they took earlier.
#include <caffe/syncedmem.hpp>

#include <future>
#include <vector>

#include "../check.h"

constexpr int COUNT = 1 << 18, STEPS = 20;

__global__ void descend(float* weights, const float* batch) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  for (const long long start = clock64(); clock64() - start < 200000;) {
  }
  weights[i] -= 0.5f * (weights[i] - batch[i]);
}

static float sample(int step, int i) { return (step * 31 + i) % 16; }

int main() {
  caffe::SyncedMemory weights(COUNT * sizeof(float)), even(weights.size()), odd(weights.size());
  caffe::SyncedMemory* batches[] = {&even, &odd};
  std::vector<float> expected(COUNT);
  cudaStream_t prefetching;
  OK(cudaStreamCreateWithFlags(&prefetching, cudaStreamNonBlocking));
  const auto prefetch = [&](int step) {
    float* values = static_cast<float*>(batches[step % 2]->mutable_cpu_data());
    for (int i = 0; i < COUNT; i++) values[i] = sample(step, i);
    batches[step % 2]->async_gpu_push(prefetching);
  };

  float* const on_gpu = static_cast<float*>(weights.mutable_gpu_data());
  auto next = std::async(std::launch::async, prefetch, 0);
  for (int step = 0; step < STEPS; step++) {
    next.get();
    next = std::async(std::launch::async, prefetch, step + 1);
    CHECK(weights.mutable_gpu_data() == on_gpu);
    descend<<<COUNT / 256, 256>>>(on_gpu, static_cast<const float*>(batches[step % 2]->gpu_data()));
    for (int i = 0; i < COUNT; i++) expected[i] -= 0.5f * (expected[i] - sample(step, i));
    if (step % 10 == 9) {
      OK(memcmp(weights.cpu_data(), expected.data(), weights.size()));
      static_cast<float*>(weights.mutable_cpu_data())[step] = expected[step] = -8;
    }
  }
  cudaPointerAttributes attributes;
  OK(cudaPointerGetAttributes(&attributes, weights.cpu_data()));
  CHECK(attributes.type == cudaMemoryTypeHost);
  OK(cudaDeviceSynchronize());
  return 0;
}
