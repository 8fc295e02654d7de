// Replays a trace through c10's allocator interface, as tensors do, on whichever allocator PyTorch has in place.
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAStream.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <vector>

// With no bytes, it frees the slot.
struct Event {
  std::uint64_t slot, stream, bytes;
};

// Writes the nanoseconds that each batch of events took. What the trace leaves live is freed off the clock.
extern "C" void replay(const Event* events, std::size_t count, const c10::StreamId* streams, std::size_t batch,
                       double* times) {
  c10::Allocator* allocator = c10::cuda::CUDACachingAllocator::get();
  auto by_slot = [](const Event& a, const Event& b) { return a.slot < b.slot; };
  std::vector<c10::DataPtr> slots(std::max_element(events, events + count, by_slot)->slot + 1);
  std::uint64_t current = UINT64_MAX;
  for (std::size_t first = 0; first < count; first += batch) {
    auto start = std::chrono::steady_clock::now();
    for (const Event* event = events + first; event < events + std::min(first + batch, count); ++event) {
      if (event->bytes == 0) {
        slots[event->slot].clear();
        continue;
      }
      if (event->stream != current) {
        current = event->stream;
        c10::cuda::setCurrentCUDAStream(c10::cuda::CUDAStream::unpack3(streams[current], 0, c10::kCUDA));
      }
      slots[event->slot] = allocator->allocate(event->bytes);
    }
    *times++ = std::chrono::duration<double, std::nano>(std::chrono::steady_clock::now() - start).count();
  }
}
