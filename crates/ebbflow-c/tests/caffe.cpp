// caffe/syncedmem.hpp, on its own or in a tree, with or without CPU_ONLY. Usage: caffe cpu|gpu
#include <caffe/syncedmem.hpp>

#include "driver.h"

using caffe::SyncedMemory;

// It is destroyed after the driver has shut down.
static SyncedMemory global(100);

template <class Action>
static bool throws(Action action) {
  try {
    action();
  } catch (const std::exception& error) {
    return *error.what();
  }
  return false;
}

static void the_host_side_starts_as_zero_and_stays_put() {
  for (int round = 0; round < 2; round++) {
    SyncedMemory memory(1003);
    CHECK(memory.head() == SyncedMemory::UNINITIALIZED && memory.size() == 1003);
    const void* first = memory.cpu_data();
    CHECK(all_are(first, 1003, 0) && memory.head() == SyncedMemory::HEAD_AT_CPU);
    CHECK(memset(memory.mutable_cpu_data(), 1, 1003) == first);

    char mine[1003] = {5};
    memory.set_cpu_data(mine);
    CHECK(memory.cpu_data() == mine && mine[0] == 5 && all_are(first, 1003, 1));
    CHECK(throws([&] { memory.set_cpu_data(nullptr); }) && memory.mutable_cpu_data() == mine);
  }
  SyncedMemory empty, huge(SIZE_MAX);
  CHECK(empty.size() == 0 && empty.cpu_data() && throws([&] { huge.cpu_data(); }));
  CHECK(huge.head() == SyncedMemory::UNINITIALIZED && global.mutable_cpu_data());
}

static void host_memory_is_freed_as_it_was_made(bool pins) {
  void *flagged, *bare;
  bool use_cuda = !pins;
  caffe::CaffeMallocHost(&flagged, 100, &use_cuda);
  caffe::CaffeMallocHost(&bare, 0);
  CHECK(use_cuda == pins && ebbflow_is_default_pinned(bare) == pins);
  memset(flagged, 1, 100);
#ifdef EBBFLOW_IN_CAFFE
  caffe::Caffe::set_mode(pins ? caffe::Caffe::CPU : caffe::Caffe::GPU);
#endif
  caffe::CaffeFreeHost(flagged, use_cuda);
  caffe::CaffeFreeHost(bare);
  caffe::CaffeFreeHost(nullptr);
  CHECK(!ebbflow_is_default_pinned(flagged) && !ebbflow_is_default_pinned(bare));
}

#ifndef CPU_ONLY
static void the_head_moves_as_in_caffe() {
  const Stream blocking = new_stream(BLOCKING), other = new_stream(NON_BLOCKING);
  SyncedMemory memory(4096);
  const void* on_gpu = memory.gpu_data();
  CHECK(memory.head() == SyncedMemory::HEAD_AT_GPU && gpu_has(on_gpu, 4096, 0, other));
  delay(blocking);
  CU(cuMemsetD8Async, memory.mutable_gpu_data(), 1, 4096, blocking);
  CHECK(all_are(memory.cpu_data(), 4096, 1) && memory.head() == SyncedMemory::SYNCED);

  void* on_cpu = memset(memory.mutable_cpu_data(), 2, 4096);
  CHECK(memory.head() == SyncedMemory::HEAD_AT_CPU);
  delay(nullptr);
  CHECK(memory.gpu_data() == on_gpu && memory.head() == SyncedMemory::SYNCED);
  memset(on_cpu, 3, 4096);
  CHECK(gpu_has(on_gpu, 4096, 2, other));

  void* mine;
  CU(cuMemAlloc_v2, &mine, 4096);
  memory.set_gpu_data(mine);
  CU(cuMemsetD8Async, mine, 4, 4096, nullptr);
  CHECK(memory.head() == SyncedMemory::HEAD_AT_GPU && memory.gpu_data() == mine);
  CHECK(memory.cpu_data() == on_cpu && all_are(on_cpu, 4096, 4) && gpu_has(on_gpu, 4096, 2, nullptr));
  CU(cuMemFree_v2, mine);
}

static void a_push_is_ordered_with_both_sides() {
  const Stream stream = new_stream(NON_BLOCKING);
  SyncedMemory batch(4096), seen(3 * 4096);
  CHECK(throws([&] { batch.async_gpu_push(stream); }));
  char* copies = static_cast<char*>(seen.mutable_gpu_data());
  for (int round = 0; round < 3; round++) {
    memset(batch.mutable_cpu_data(), 1 + round, 4096);
    if (round != 1) delay(stream);
    batch.async_gpu_push(stream);
    CHECK(batch.head() == SyncedMemory::SYNCED);
    const void* pushed = batch.gpu_data();
    delay(nullptr);
    CU(cuMemcpyDtoDAsync_v2, copies + round * 4096, pushed, 4096, nullptr);
  }
  const char* result = static_cast<const char*>(seen.cpu_data());
  for (int round = 0; round < 3; round++) CHECK(all_are(result + round * 4096, 4096, 1 + round));
}

static void a_push_of_adopted_memory_follows_earlier_kernels() {
  const Stream stream = new_stream(NON_BLOCKING);
  SyncedMemory source(4096), memory(4096);
  void* values = memset(source.mutable_cpu_data(), 2, 4096);
  void* on_gpu = memory.mutable_gpu_data();
  delay(nullptr);
  CU(cuMemsetD8Async, on_gpu, 1, 4096, nullptr);
  memory.set_cpu_data(values);
  memory.async_gpu_push(stream);
  CU(cuStreamSynchronize, stream);
  CHECK(gpu_has(memory.gpu_data(), 4096, 2, nullptr));
}
#endif

int main(int count, char** arguments) {
  CHECK(count == 2);
  const bool has_gpu = strcmp(arguments[1], "gpu") == 0;
#ifdef EBBFLOW_IN_CAFFE
  host_memory_is_freed_as_it_was_made(false);
#endif
  the_host_side_starts_as_zero_and_stays_put();
  host_memory_is_freed_as_it_was_made(has_gpu);
  if (!has_gpu) {
    CHECK(throws([] { global.gpu_data(); }) && global.head() == SyncedMemory::HEAD_AT_CPU);
    return 0;
  }
#ifndef CPU_ONLY
  use_gpu(0);
  the_head_moves_as_in_caffe();
  a_push_is_ordered_with_both_sides();
  a_push_of_adopted_memory_follows_earlier_kernels();
  CHECK(global.mutable_gpu_data() != nullptr);
#endif
  return 0;
}
