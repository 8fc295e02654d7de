// A lock for bookkeeping that never waits. It costs one atomic operation, where a mutex costs two.
#pragma once

#include <atomic>
#include <chrono>
#include <thread>

namespace ebbflow {

class SpinLock {
 public:
  void lock() {
    if (taken_.exchange(true, std::memory_order_acquire)) [[unlikely]] contend();
  }

  void unlock() { taken_.store(false, std::memory_order_release); }

 private:
  // Naps let a holder run that was preempted, or that is copying all the books.
  [[gnu::cold, gnu::noinline]] void contend() {
    do {
      for (int looks = 0; taken_.load(std::memory_order_relaxed); ++looks) {
        if (looks > 1000) std::this_thread::sleep_for(std::chrono::microseconds(20));
      }
    } while (taken_.exchange(true, std::memory_order_acquire));
  }

  std::atomic<bool> taken_{false};
};

}  // namespace ebbflow
