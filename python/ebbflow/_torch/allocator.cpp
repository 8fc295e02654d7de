// PyTorch's CUDA allocator interface over ebbflow's pools.
//
// It derives from the pluggable allocator so that methods added by later releases of PyTorch raise an error that
// names them, where they would otherwise break the build.
#include <c10/core/impl/GPUTrace.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/csrc/cuda/CUDAPluggableAllocator.h>

#include <bitset>

#include "history.h"
#include "ledger.h"
#include "pinned.h"
#include "private_pools.h"
#include "segments.h"

namespace ebbflow {
namespace {

namespace caching = c10::cuda::CUDACachingAllocator;
using c10::DeviceIndex;
using c10::MempoolId_t;

void delete_block(void* address);

struct Checkpoint : caching::AllocatorState {
  MempoolId_t pool;
  std::vector<Block> blocks;
};

class Allocator final : public torch::cuda::CUDAPluggableAllocator::CUDAPluggableAllocator {
 public:
  Allocator() : CUDAPluggableAllocator(nullptr, nullptr) {}

  std::string name() override { return "ebbflow"; }
  bool initialized() override { return devices_ > 0; }
  c10::DeleterFnPtr raw_deleter() const override { return delete_block; }

  void init(int device_count) override {
    devices_ = device_count;
    watch_forks();
  }

  // Allocating and freeing

  c10::DataPtr allocate(std::size_t bytes) override {
    DeviceIndex device = c10::cuda::current_device();
    auto stream = c10::cuda::getCurrentCUDAStream(device);
    return own(take(device, bytes, stream, is_lasting(stream)), device);
  }

  void* raw_alloc(std::size_t bytes) override { return allocate(bytes).release_context(); }

  void* raw_alloc_with_stream(std::size_t bytes, cudaStream_t stream) override {
    auto current = c10::cuda::getCurrentCUDAStream();
    return take(current.device_index(), bytes, stream, stream == current && is_lasting(current));
  }

  void raw_delete(void* address) override {
    TORCH_CHECK(give_back(address), "invalid device pointer: ", address);
  }

  bool give_back(void* address) {
    if (!address || forked) return true;
    std::optional<Block> block = ledger_.remove(address);
    if (!block) return false;
    history_.freed(*block);
    table->free(block->lease);
    report(*block, -static_cast<std::int64_t>(block->rounded()));
    return true;
  }

  // Memory from elsewhere, such as DLPack, is its owner's to protect.
  void recordStream(const c10::DataPtr& data, c10::cuda::CUDAStream stream) override {
    ledger_.with(data.get(), [&](Block& block) {
      if (block.device == stream.device_index() && block.stream == stream.stream() && is_lasting(stream)) return;
      check(table->mark(block.lease, stream.device_index(), stream, is_lasting(stream)));
    });
  }

  void* getBaseAllocation(void* address, std::size_t* size) override {
    bool known = ledger_.with(address, [&](Block& block) {
      if (size) *size = block.rounded();
    });
    TORCH_CHECK(known, "invalid device pointer: ", address);
    return address;
  }

  // Limits and statistics

  void emptyCache(MempoolId_t) override {
    private_pools_.forget_failed_captures();
    collect_shared_tensors();
    check(table->trim());
  }

  void enable(bool caching) override {
    TORCH_CHECK(caching, "ebbflow does not support caching_allocator_enable(False); start with EBBFLOW_CONF=mode=off");
  }

  void setMemoryFraction(double fraction, DeviceIndex device) override {
    check(table->set_fraction(checked(device), fraction));
  }

  double getMemoryFraction(DeviceIndex device) override {
    double fraction = 1;
    check(table->fraction(checked(device), &fraction));
    return fraction;
  }

  void cacheInfo(DeviceIndex device, std::size_t* largest_block) override {
    std::uint64_t available = 0;
    check(table->available(checked(device), &available));
    *largest_block = std::max<std::size_t>(*largest_block, available);
  }

  std::vector<caching::StreamSegmentSize> getExpandableSegmentSizes(DeviceIndex) override { return {}; }
  DeviceStats getDeviceStats(DeviceIndex device) override { return ledger_.stats(device, figures_of(checked(device))); }

  void resetAccumulatedStats(DeviceIndex device) override {
    getDeviceStats(device);
    ledger_.reset_totals(device);
  }

  void resetPeakStats(DeviceIndex device) override {
    check(table->reset_peaks(checked(device)));
    ledger_.reset_peaks(device);
  }

  // Graphs and private pools

  void beginAllocateToPool(DeviceIndex device, MempoolId_t id, PrivatePools::Filter filter) override {
    private_pools_.begin(checked(device), id, std::move(filter));
  }

  void endAllocateToPool(DeviceIndex device, MempoolId_t id) override { private_pools_.end(device, id); }

  void releasePool(DeviceIndex device, MempoolId_t id) override {
    if (!forked) private_pools_.release(device, id);
  }

  int getPoolUseCount(DeviceIndex device, MempoolId_t id) override { return private_pools_.uses(device, id); }
  void setUseOnOOM(DeviceIndex device, MempoolId_t id, bool use) override { private_pools_.set_spare(device, id, use); }

  void createOrIncrefPool(DeviceIndex device, MempoolId_t id, std::shared_ptr<CUDAAllocator> custom) override {
    TORCH_CHECK(!custom, "ebbflow does not support a MemPool with a custom allocator");
    private_pools_.retain(checked(device), id);
  }

  void setNoSplit(DeviceIndex device, MempoolId_t id) override {
    // The MemPool is never constructed, so nothing else would release its pool.
    private_pools_.release(device, id);
    TORCH_CHECK(false, "ebbflow does not support MemPool(no_split=True)");
  }

  bool checkPoolLiveAllocations(DeviceIndex device, MempoolId_t id, const std::unordered_set<void*>& live) override {
    std::vector<Block> blocks = blocks_in(device, id);
    return blocks.size() == live.size() &&
           std::all_of(blocks.begin(), blocks.end(), [&](const Block& block) { return live.count(block.address); });
  }

  std::shared_ptr<caching::AllocatorState> getCheckpointState(DeviceIndex device, MempoolId_t id) override {
    auto checkpoint = std::make_shared<Checkpoint>();
    checkpoint->pool = private_pools_.named(device, id).id;
    checkpoint->blocks = blocks_in(device, id);
    return checkpoint;
  }

  // Frees all of the pool's blocks, and brings those of the checkpoint back at their addresses.
  caching::CheckpointDelta setCheckpointPoolState(DeviceIndex device,
                                                  std::shared_ptr<caching::AllocatorState> state) override {
    auto checkpoint = std::dynamic_pointer_cast<Checkpoint>(state);
    TORCH_CHECK(checkpoint, "ebbflow: the checkpoint is another allocator's");
    Destination pool = private_pools_.named(device, checkpoint->pool);
    caching::CheckpointDelta delta;
    for (const Block& block : blocks_in(device, pool.id)) {
      give_back(block.address);
      delta.ptrs_freed.push_back(block.address);
    }
    for (Block block : checkpoint->blocks) {
      check(place(block, false, pool));
      delta.dataptrs_allocd.push_back(own(block.address, device));
    }
    return delta;
  }

  // Snapshots

  void recordHistory(bool enabled, CreateContextFn gatherer, std::size_t most_entries, RecordContext when, bool clear,
                     const std::vector<std::string>& skipped) override {
    history_.configure(enabled, gatherer, most_entries, when, clear, skipped);
  }

  bool isHistoryEnabled() override { return history_.enabled(); }
  void pushCompileContext(std::string& context) override { History::compile_contexts.push_back(context); }
  void setUserMetadata(const std::string& metadata) override { History::user_metadata = metadata; }
  std::string getUserMetadata() override { return History::user_metadata; }

  // An override in the releases that have it.
  bool supportsUserMetadata() { return true; }

  void popCompileContext() override {
    if (!History::compile_contexts.empty()) History::compile_contexts.pop_back();
  }

  void recordAnnotation(const std::vector<std::pair<std::string, std::string>>& metadata) override {
    if (history_.enabled()) history_.annotate(c10::cuda::current_device(), metadata);
  }

  caching::SnapshotInfo snapshot(MempoolId_t only, bool with_traces) override {
    caching::SnapshotInfo snapshot{};
    for (DeviceIndex device = 0; device < devices_; ++device) add_segments(device, snapshot.segments);
    auto elsewhere = [&](const SegmentInfo& s) { return only != MempoolId_t{0, 0} && s.owner_private_pool_id != only; };
    auto& segments = snapshot.segments;
    segments.erase(std::remove_if(segments.begin(), segments.end(), elsewhere), segments.end());
    std::sort(segments.begin(), segments.end(), [](const auto& a, const auto& b) { return a.address < b.address; });
    if (with_traces) {
      snapshot.device_traces.resize(devices_);
      history_.copy_into(snapshot);
    }
    snapshot.config_metadata.max_split_size = SIZE_MAX;
    return snapshot;
  }

  void attachOutOfMemoryObserver(caching::OutOfMemoryObserver observer) override {
    std::lock_guard lock(observers_mutex_);
    observers_.push_back(std::move(observer));
  }

  void attachAllocatorTraceTracker(caching::AllocatorTraceTracker) override {
    TORCH_CHECK(false, "ebbflow does not support attachAllocatorTraceTracker, which NCCL's buffer registration needs");
  }

  // Other processes and devices

  caching::ShareableHandle shareIpcHandle(void* address) override {
    caching::ShareableHandle shared{};
    bool known = ledger_.with(address, [&](Block& block) {
      const char* handle = nullptr;
      std::size_t length = 0;
      std::uint64_t offset = 0;
      TORCH_CHECK(table->share(block.lease, &handle, &length, &offset) == kOk,
                  "ebbflow cannot share this tensor with another process: ", table->last_error());
      shared = {static_cast<std::ptrdiff_t>(offset), std::string(handle, length)};
    });
    TORCH_CHECK(known, "invalid device pointer: ", address);
    return shared;
  }

  std::shared_ptr<void> getIpcDevPtr(std::string handle) override {
    Import* import = nullptr;
    void* address = nullptr;
    check(table->import(c10::cuda::current_device(), handle.data(), handle.size(), &import, &address));
    return {std::shared_ptr<Import>(import, table->close_import), address};
  }

  void enablePeerAccess(DeviceIndex device, DeviceIndex owner) override { check(table->grant_peer(owner, device)); }

  // A plain copy between devices fails on mapped pages unless peer access is on.
  cudaError_t memcpyAsync(void* to, int to_device, const void* from, int from_device, std::size_t bytes,
                          cudaStream_t stream, bool peer_access) override {
    if (peer_access || to_device == from_device) return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream);
    return cudaMemcpyPeerAsync(to, to_device, from, from_device, bytes, stream);
  }

 private:
  static c10::DataPtr own(void* address, DeviceIndex device) {
    return {address, address, delete_block, c10::Device(c10::kCUDA, device)};
  }

  DeviceIndex checked(DeviceIndex device) const {
    TORCH_CHECK(0 <= device && device < devices_, "Invalid device argument ", +device, ": did you call init?");
    return device;
  }

  std::vector<Block> blocks_in(DeviceIndex device, MempoolId_t id) {
    return ledger_.select([&](const Block& block) { return block.device == device && block.pool == id; });
  }

  void* take(DeviceIndex device, std::size_t bytes, cudaStream_t stream, bool lasting) {
    if (bytes == 0) return nullptr;
    TORCH_CHECK(!forked, "ebbflow: CUDA cannot be used in a process that was forked after it started");
    make_context_current(device, stream);
    Block block{nullptr, nullptr, bytes, device, stream, {0, 0}, history_.stack(RecordContext::STATE)};
    Destination destination = private_pools_.route(device, stream);
    Status status = place(block, lasting, destination);
    if (status == kOutOfMemory && collect_shared_tensors()) status = place(block, lasting, destination);
    if (status == kOutOfMemory) {
      std::string explanation = table->last_error();
      for (const Destination& spare : private_pools_.all(device, true)) {
        if (!destination.arena && place(block, lasting, spare) == kOk) return block.address;
      }
      fail(block, explanation);
    }
    check(status);
    return block.address;
  }

  // Allocates `block`, at its address if it has one, and enters it in the books.
  Status place(Block& block, bool lasting, const Destination& destination) {
    Request request{static_cast<std::uint32_t>(block.device), lasting, block.stream, block.bytes, destination.arena.get(),
                    block.address};
    block.lease = nullptr;
    Status status = table->alloc(&request, &block.lease, &block.address);
    if (status != kOk) return status;
    block.pool = destination.id;
    ledger_.add(block);
    history_.allocated(block);
    report(block, block.rounded());
    return kOk;
  }

  // Code that goes on to use the driver directly expects an allocation to have left the context current.
  static void make_context_current(DeviceIndex device, cudaStream_t stream) {
    thread_local std::bitset<128> done;
    if (done[device]) return;
    (void)is_capturing(stream);
    done[device] = true;
  }

  // Frees the tensors sent to other processes that those have let go of. Returns whether there were any.
  static bool collect_shared_tensors() {
    bool freed = false;
    for (const auto& name : c10::FreeCudaMemoryCallbacksRegistry()->Keys()) {
      freed |= c10::FreeCudaMemoryCallbacksRegistry()->Create(name)->Execute();
    }
    return freed;
  }

  // Tells PyTorch's profiler and sanitizer of an allocation, or with a negative `change` of a free.
  void report(const Block& block, std::int64_t change) {
    if (c10::memoryProfilingEnabled()) {
      c10::reportMemoryUsageToProfiler(block.address, change, ledger_.allocated_bytes(block.device),
                                       figures_of(block.device).held, c10::Device(c10::kCUDA, block.device));
    }
    if (const auto* tracer = c10::impl::GPUTrace::get_trace()) {
      auto address = reinterpret_cast<std::uintptr_t>(block.address);
      change > 0 ? (*tracer)->trace_gpu_memory_allocation(c10::kCUDA, address)
                 : (*tracer)->trace_gpu_memory_deallocation(c10::kCUDA, address);
    }
  }

  [[noreturn]] void fail(Block block, const std::string& explanation) {
    Figures figures = figures_of(block.device);
    std::uint64_t available = 0;
    table->available(block.device, &available);
    ledger_.count_out_of_memory(block.device);
    // An out-of-memory entry keeps the free bytes where others keep an address.
    block.address = reinterpret_cast<void*>(available);
    history_.add(TraceEntry::OOM, block, block.bytes, block.context);
    c10::reportOutOfMemoryToProfiler(block.bytes, ledger_.allocated_bytes(block.device), figures.held,
                                     c10::Device(c10::kCUDA, block.device));
    std::unique_lock lock(observers_mutex_);
    auto observers = observers_;
    lock.unlock();
    for (const auto& observer : observers) observer(block.device, block.bytes, figures.capacity, available);
    C10_THROW_ERROR(OutOfMemoryError, "CUDA out of memory. ebbflow: " + explanation);
  }

  void add_segments(DeviceIndex device, std::vector<SegmentInfo>& segments) {
    std::map<MempoolId_t, std::int64_t> cached;
    cached[{0, 0}] = figures_of(device).held;
    for (const Destination& pool : private_pools_.all(device, false)) {
      cached[{0, 0}] -= cached[pool.id] = table->arena_held(pool.arena.get());
    }
    for (const Block& block : ledger_.select([&](const Block& block) { return block.device == device; })) {
      segments.push_back(live_segment(block));
      cached[cached.count(block.pool) ? block.pool : MempoolId_t{0, 0}] -= block.rounded();
    }
    std::size_t address = 512;
    for (const auto& [pool, bytes] : cached) {
      if (bytes <= 0) continue;
      segments.push_back(cached_segment(device, pool, address, bytes));
      address += bytes;
    }
  }

  std::atomic<int> devices_{0};
  Ledger ledger_;
  History history_;
  PrivatePools private_pools_;
  std::mutex observers_mutex_;
  std::vector<caching::OutOfMemoryObserver> observers_;
};

// Never destroyed, since tensors are freed until the very end.
Allocator* const instance = new Allocator;

// A deleter must not throw.
void delete_block(void* address) {
  if (!instance->give_back(address)) TORCH_WARN("ebbflow: ignoring the free of an unknown address ", address);
}

}  // namespace
}  // namespace ebbflow

extern "C" {

// Returns 0 if installed, 1 if CUDA has started on another allocator, and 2 if the table is from another build.
C10_EXPORT int ebbflow_install(const ebbflow::Table* table) {
  using namespace ebbflow;
  if (table->size != sizeof(Table)) return 2;
  auto* current = caching::allocator.load();
  if (current != instance && current->initialized()) return 1;
  // PyTorch reads its settings on first use, and then insists that a `backend` there names the allocator in place.
  try {
    c10::CachingAllocator::AcceleratorAllocatorConfig::instance();
    caching::CUDAAllocatorConfig::instance();
  } catch (const std::exception&) {
    // PyTorch meets the bad setting again at first use, and reports it as it always does.
  }
  ebbflow::table = table;
  caching::allocator.store(instance);
  c10::SetAllocator(c10::kCUDA, instance, 0);
  at::setHostAllocator(at::kCUDA, &PinnedAllocator::get());
  return 0;
}

C10_EXPORT int ebbflow_is_installed() { return ebbflow::caching::allocator.load() == ebbflow::instance; }
}
