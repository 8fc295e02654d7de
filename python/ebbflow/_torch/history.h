// What `torch.cuda.memory._record_memory_history` asks for, and the trackers that NCCL registers segments with.
#pragma once

#include <algorithm>
#include <atomic>
#include <deque>
#include <string>

#include "ledger.h"

namespace ebbflow {

class History {
 public:
  inline static thread_local std::vector<std::string> compile_contexts;
  inline static thread_local std::string user_metadata;

  // `skipped_actions` has a bit for each kind of entry to leave out.
  void configure(bool enabled, CreateContextFn gatherer, std::size_t most_entries, RecordContext when, bool clear,
                 unsigned skipped_actions) {
    TORCH_CHECK(when == RecordContext::NEVER || gatherer, "recording stacks needs a way to gather them");
    std::lock_guard lock(mutex_);
    gatherer_ = enabled ? gatherer : nullptr;
    when_ = enabled ? when : RecordContext::NEVER;
    most_entries_ = std::max<std::size_t>(most_entries, 1);
    skipped_actions_ = skipped_actions;
    enabled_ = enabled;
    if (!enabled || clear) {
      traces_.clear();
      annotations_.clear();
    }
  }

  bool enabled() const { return enabled_.load(std::memory_order_relaxed); }

  // The caller's stack, if stacks are kept at `level`. It may take the GIL, so call it with no lock held.
  Context stack(RecordContext level) const {
    CreateContextFn gatherer = gatherer_;
    return gatherer && when_.load() >= level ? gatherer() : nullptr;
  }

  // Each block of the pool's is shown as a segment of its own, since pages do not map onto PyTorch's segments.
  void allocated(const Block& block) {
    if (!enabled()) return;
    if (!block.segments) add(TraceEntry::SEGMENT_ALLOC, block, block.rounded(), block.context);
    add(TraceEntry::ALLOC, block, block.bytes, block.context);
  }

  void freed(const Block& block) {
    if (!enabled()) return;
    Context context = stack(RecordContext::ALL);
    if (!context) context = block.context;
    add(TraceEntry::FREE_REQUESTED, block, block.bytes, context);
    add(TraceEntry::FREE_COMPLETED, block, block.bytes, context);
    if (!block.segments) add(TraceEntry::SEGMENT_FREE, block, block.rounded(), context);
  }

  void add(TraceEntry::Action action, const Block& block, std::size_t size, const Context& context) {
    if (!enabled()) return;
    TraceEntry entry = entry_for(action, block, size, context);
    std::lock_guard lock(mutex_);
    if (skipped_actions_ >> action & 1) return;
    if (traces_.size() <= static_cast<std::size_t>(block.device)) traces_.resize(block.device + 1);
    push(traces_[block.device], std::move(entry));
  }

  void attach(records::AllocatorTraceTracker tracker) {
    std::lock_guard lock(mutex_);
    trackers_.push_back(std::move(tracker));
  }

  // Trackers hear only of real segments. They would register the others, whose pages come and go.
  void announce(TraceEntry::Action action, const Block& segment) {
    add(action, segment, segment.bytes, segment.context);
    std::unique_lock lock(mutex_);
    auto trackers = trackers_;
    lock.unlock();
    for (const auto& tracker : trackers) tracker(entry_for(action, segment, segment.bytes, segment.context));
  }

  void annotate(c10::DeviceIndex device, const std::vector<std::pair<std::string, std::string>>& metadata) {
    AnnotationEntry entry(device, 0);
    entry.time_.t_ = microseconds();
    for (const auto& [key, value] : metadata) entry.recordUserMetadata(key, value);
    std::lock_guard lock(mutex_);
    push(annotations_, std::move(entry));
  }

  void copy_into(c10::cuda::CUDACachingAllocator::SnapshotInfo& snapshot) {
    std::lock_guard lock(mutex_);
    snapshot.device_traces.resize(std::max(snapshot.device_traces.size(), traces_.size()));
    for (std::size_t device = 0; device < traces_.size(); ++device) {
      snapshot.device_traces[device].assign(traces_[device].begin(), traces_[device].end());
    }
    snapshot.external_annotations.assign(annotations_.begin(), annotations_.end());
  }

 private:
  static c10::time_t microseconds() { return c10::getTimeSinceEpoch() / 1000; }

  TraceEntry entry_for(TraceEntry::Action action, const Block& block, std::size_t size, const Context& context) const {
    TraceEntry entry(action, block.device, reinterpret_cast<std::size_t>(block.address), size, block.stream, block.pool,
                     0, when_.load() >= RecordContext::ALLOC ? context : nullptr,
                     compile_contexts.empty() ? "N/A" : compile_contexts.back());
    entry.time_.t_ = microseconds();
#if EBBFLOW_TORCH >= 210
    entry.user_metadata_ = user_metadata;
#endif
    return entry;
  }

  template <typename Entry>
  void push(std::deque<Entry>& entries, Entry entry) {
    entries.push_back(std::move(entry));
    while (entries.size() > most_entries_) entries.pop_front();
  }

  std::atomic<bool> enabled_{false};
  std::atomic<CreateContextFn> gatherer_{nullptr};
  std::atomic<RecordContext> when_{RecordContext::NEVER};
  std::mutex mutex_;
  std::size_t most_entries_ = 1;
  unsigned skipped_actions_ = 0;
  std::vector<std::deque<TraceEntry>> traces_;
  std::deque<AnnotationEntry> annotations_;
  std::vector<records::AllocatorTraceTracker> trackers_;
};

}  // namespace ebbflow
