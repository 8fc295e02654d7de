// A program as CNMeM's users write them: the runtime, threads with a stream each, and a device reset between uses.
#include <cnmem.h>

#include <thread>
#include <vector>

#include "../../ebbflow-c/tests/check.h"

constexpr int STREAMS = 4, COUNT = 1 << 16, ROUNDS = 100;
constexpr size_t BYTES = COUNT * sizeof(int);

__global__ void set(int* values, int value) { values[blockIdx.x * blockDim.x + threadIdx.x] = value; }

__global__ void add_slowly(int* total, const int* values) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  for (const long long start = clock64(); clock64() - start < 100000;) {
  }
  total[i] += values[i];
}

static size_t free_on_device() {
  size_t free, total;
  OK(cudaMemGetInfo(&free, &total));
  return free;
}

// Each temporary is freed with its work still queued.
static void sum_on(cudaStream_t stream, int* total, int step, bool managed) {
  int* temporary;
  set<<<COUNT / 256, 256, 0, stream>>>(total, 0);
  for (int round = 0; round < ROUNDS; round++) {
    // There is room for only some of the temporaries, so the streams steal from each other.
    cnmemStatus_t status;
    while ((status = cnmemMalloc(reinterpret_cast<void**>(&temporary), BYTES, stream)) == CNMEM_STATUS_OUT_OF_MEMORY) {
    }
    OK(status);
    set<<<COUNT / 256, 256, 0, stream>>>(temporary, step);
    add_slowly<<<COUNT / 256, 256, 0, stream>>>(total, temporary);
    OK(cnmemFree(temporary, stream));
    std::this_thread::sleep_for(std::chrono::microseconds(20));
  }
  std::vector<int> seen(COUNT);
  OK(cudaMemcpyAsync(seen.data(), total, BYTES, cudaMemcpyDefault, stream));
  OK(cudaStreamSynchronize(stream));
  CHECK(seen == std::vector<int>(COUNT, step * ROUNDS) && (!managed || total[1] == seen[1]));
}

static void sum_on_several_streams(unsigned flags) {
  cudaStream_t streams[STREAMS];
  std::vector<size_t> reserves(STREAMS, BYTES);
  for (int i = 0; i < STREAMS; i++) OK(cudaStreamCreateWithFlags(&streams[i], i % 2 ? cudaStreamNonBlocking : 0));
  const cnmemDevice_t device = {0, (STREAMS + 2) * BYTES, STREAMS, streams, reserves.data()};
  OK(cnmemInit(1, &device, flags | CNMEM_FLAGS_CANNOT_GROW));
  std::vector<std::thread> threads;
  int* totals[STREAMS];
  for (int i = 0; i < STREAMS; i++) OK(cnmemMalloc(reinterpret_cast<void**>(&totals[i]), BYTES, streams[i]));
  for (int i = 0; i < STREAMS; i++) {
    threads.emplace_back(sum_on, streams[i], totals[i], i + 1, flags == CNMEM_FLAGS_MANAGED);
  }
  for (auto& thread : threads) thread.join();
  for (cudaStream_t stream : streams) OK(cudaStreamDestroy(stream));
  OK(cnmemFinalize());
}

// In a new context, with blocks still allocated and their streams destroyed.
static void finalizing_gives_everything_back(size_t size, unsigned flags) {
  OK(cudaDeviceReset());
  cudaStream_t streams[2];
  void* block;
  for (cudaStream_t& stream : streams) OK(cudaStreamCreate(&stream));
  // The driver keeps what it takes for a context's first stream.
  const size_t before = free_on_device();
  const cnmemDevice_t device = {0, size, 2, streams, nullptr};
  OK(cnmemInit(1, &device, flags));
  OK(cnmemMalloc(&block, 4096, streams[0]));
  OK(cnmemFree(block, nullptr));
  OK(cnmemMalloc(&block, 8192, streams[1]));
  CHECK(flags == CNMEM_FLAGS_MANAGED || free_on_device() < before);
  for (cudaStream_t stream : streams) OK(cudaStreamDestroy(stream));
  OK(cnmemFinalize());
  CHECK(free_on_device() == before);
}

int main() {
  for (unsigned flags : {CNMEM_FLAGS_DEFAULT, CNMEM_FLAGS_MANAGED}) {
    sum_on_several_streams(flags);
    finalizing_gives_everything_back(4096, flags);
  }
  finalizing_gives_everything_back(0, CNMEM_FLAGS_DEFAULT);
  return 0;
}
