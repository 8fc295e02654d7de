// PyTorch's `pin_memory`, over the pinned pool.
#pragma once

#include <ATen/core/CachingHostAllocator.h>
#include <c10/cuda/CUDAFunctions.h>
#include <c10/util/flat_hash_map.h>

#include <map>
#include <memory>
#include <set>

#include "ledger.h"

namespace ebbflow {

class PinnedAllocator final : public at::HostAllocator {
 public:
  // Never destroyed, since tensors are freed until the very end.
  static PinnedAllocator& get() {
    static auto* instance = new PinnedAllocator;
    return *instance;
  }

  c10::DataPtr allocate(std::size_t bytes) override {
    if (bytes == 0) return {nullptr, nullptr, give_back, c10::kCPU};
    TORCH_CHECK(!forked, "ebbflow: memory cannot be pinned in a process that was forked after CUDA started");
    watch_forks();
    Pinned* pinned = nullptr;
    void* address = nullptr;
    // The current device may be one that the program does not use, and pinning would make a context there.
    auto in_use = c10::cuda::getDeviceIndexWithPrimaryContext();
    check(table->pin(in_use ? *in_use : c10::cuda::current_device(), bytes, &pinned, &address));
    auto block = std::make_shared<HostBlock>(pinned, bytes);
    std::int64_t held = table->pinned_held();
    // A kernel in the graph may be given the address directly, with no copy that would be reported.
    if (any_captures_) keep_for_graph(block, c10::cuda::getCurrentCUDAStream());
    std::lock_guard lock(mutex_);
    blocks_.emplace(address, std::move(block));
    live_blocks().increase(1);
    live_bytes().increase(bytes);
    see_held(held);
    return {address, address, give_back, c10::kCPU};
  }

  c10::DeleterFnPtr raw_deleter() const override { return give_back; }
  void copy_data(void* to, const void* from, std::size_t bytes) const override { default_copy_data(to, from, bytes); }

  // `context` is the start of the block, wherever in it the tensor's data is.
  bool record_event(void* data, void* context, c10::Stream used_on) override {
    c10::cuda::CUDAStream stream(used_on);
    std::unique_lock lock(mutex_);
    auto found = blocks_.find(context);
    if (found == blocks_.end()) found = blocks_.find(data);
    if (found == blocks_.end()) return false;
    std::shared_ptr<HostBlock> block = found->second;
    lock.unlock();
    if (!keep_for_graph(block, stream)) block->hold_for(stream);
    return true;
  }

  void empty_cache() override {
    let_go_of_dead_graphs();
    check(table->trim_pinned());
  }

  at::HostStats get_stats() override {
    std::int64_t held = table->pinned_held();
    std::lock_guard lock(mutex_);
    see_held(held);
    return stats_;
  }

  void reset_accumulated_stats() override { reset(&Stat::reset_accumulated); }
  void reset_peak_stats() override { reset(&Stat::reset_peak); }

#if EBBFLOW_TORCH >= 211
  void begin_allocate_to_pool(MempoolId_t id, std::function<bool(c10::Stream)> filter) override {
    std::lock_guard lock(mutex_);
    graphs_[id].uses += 1;
    captures_.emplace_back(id, std::move(filter));
    any_captures_ = true;
  }

  void end_allocate_to_pool(MempoolId_t id) override {
    std::unique_lock lock(mutex_);
    std::erase_if(captures_, [&](const auto& capture) { return capture.first == id; });
    any_captures_ = !captures_.empty();
    lock.unlock();
    let_go_of_dead_graphs();
  }

  void release_pool(MempoolId_t id) override {
    if (forked) return;
    std::unique_lock lock(mutex_);
    auto found = graphs_.find(id);
    if (found == graphs_.end() || --found->second.uses > 0) return;
    of_dead_graphs_.insert(of_dead_graphs_.end(), found->second.blocks.begin(), found->second.blocks.end());
    graphs_.erase(found);
    lock.unlock();
    let_go_of_dead_graphs();
  }
#endif

 private:
  using Stat = c10::CachingAllocator::Stat;
  static constexpr MempoolId_t kUnknownGraph{0, 0};

  struct HostBlock {
    HostBlock(Pinned* pinned, std::size_t bytes) : pinned(pinned), bytes(bytes) {}
    HostBlock(const HostBlock&) = delete;

    // Some callers report a use before they queue it, so streams that are still there are fenced once more.
    ~HostBlock() {
      for (auto [device, stream] : streams) table->hold_pinned(pinned, device, stream, true);
      table->unpin(pinned);
    }

    // The fence cannot wait until the free, when the stream may be dead or capturing.
    void hold_for(c10::cuda::CUDAStream stream) {
      std::lock_guard lock(mutex);
      check(table->hold_pinned(pinned, stream.device_index(), stream, is_lasting(stream)));
      if (is_lasting(stream)) streams.emplace(stream.device_index(), stream.stream());
    }

    // Returns whether the device could be fenced.
    bool hold_for(c10::DeviceIndex device) {
      std::lock_guard lock(mutex);
      return table->hold_pinned_for_device(pinned, device) == kOk;
    }

    std::mutex mutex;
    Pinned* pinned;
    std::size_t bytes;
    std::set<std::pair<c10::DeviceIndex, cudaStream_t>> streams;
  };

  // The graphs that share one pool, and the blocks that they read or write at every replay.
  struct Graphs {
    int uses = 0;
    std::map<std::shared_ptr<HostBlock>, c10::DeviceIndex> blocks;
  };

  using BlockOnDevice = std::pair<std::shared_ptr<HostBlock>, c10::DeviceIndex>;

  // The last replay may still be running, on any stream. A capture stops the fence, so those are tried again later.
  void let_go_of_dead_graphs() {
    std::unique_lock lock(mutex_);
    auto blocks = std::exchange(of_dead_graphs_, {});
    lock.unlock();
    std::erase_if(blocks, [](const BlockOnDevice& each) { return each.first->hold_for(each.second); });
    lock.lock();
    std::move(blocks.begin(), blocks.end(), std::back_inserter(of_dead_graphs_));
  }

  // Returns whether `stream` is capturing. If so, `block` lasts as long as the graph.
  bool keep_for_graph(const std::shared_ptr<HostBlock>& block, c10::cuda::CUDAStream stream) {
    if (!is_capturing(stream)) return false;
    std::lock_guard lock(mutex_);
    auto accepts = [&](const auto& capture) { return capture.second(stream.unwrap()); };
    auto capture = std::find_if(captures_.rbegin(), captures_.rend(), accepts);
    graphs_[capture == captures_.rend() ? kUnknownGraph : capture->first].blocks.emplace(block, stream.device_index());
    return true;
  }

  static void give_back(void* address) {
    if (!address || forked) return;
    PinnedAllocator& self = get();
    std::shared_ptr<HostBlock> block;  // dropped after unlocking
    std::lock_guard lock(self.mutex_);
    auto found = self.blocks_.find(address);
    if (found == self.blocks_.end()) return;
    block = std::move(found->second);
    self.blocks_.erase(found);
    self.live_blocks().decrease(1);
    self.live_bytes().decrease(block->bytes);
  }

#if EBBFLOW_TORCH >= 210
  Stat& live_blocks() { return stats_.active_requests; }
  Stat& live_bytes() { return stats_.active_bytes; }
  Stat& held_bytes() { return stats_.allocated_bytes; }
#else
  Stat& live_blocks() { return stats_.allocation; }
  Stat& live_bytes() { return stats_.allocated_bytes; }
  Stat& held_bytes() { return stats_.reserved_bytes; }
#endif

  void see_held(std::int64_t held) { follow(held_bytes(), held, std::max(held, held_bytes().peak)); }

  void reset(void (Stat::*change)()) {
    std::lock_guard lock(mutex_);
    for (Stat* stat : {&live_blocks(), &live_bytes(), &held_bytes()}) (stat->*change)();
  }

  // No block is fenced or dropped under it.
  std::mutex mutex_;
  std::atomic<bool> any_captures_{false};
  ska::flat_hash_map<void*, std::shared_ptr<HostBlock>> blocks_;
  std::map<MempoolId_t, Graphs> graphs_;
  std::vector<std::pair<MempoolId_t, std::function<bool(c10::Stream)>>> captures_;
  std::vector<BlockOnDevice> of_dead_graphs_;
  at::HostStats stats_;
};

}  // namespace ebbflow
