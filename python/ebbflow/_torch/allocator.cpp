// PyTorch's CUDA allocator interface over ebbflow's pools.
//
// It derives from the pluggable allocator so that methods added by later releases of PyTorch raise an error that
// names them, where they would otherwise break the build.
#include <c10/cuda/CUDAAllocatorConfig.h>
#include <c10/util/env.h>
#include <torch/csrc/cuda/CUDAPluggableAllocator.h>

#include "blocks.h"
#include "pinned.h"
#include "segments.h"
#include "sharing.h"

namespace ebbflow {
namespace {

void delete_block(void* address);

// PyTorch's own allocator, which opens what a process that is not on ebbflow sends.
caching::CUDAAllocator* displaced = nullptr;

struct Checkpoint : caching::AllocatorState {
  MempoolId_t pool;
  std::vector<Block> blocks;
};

class Allocator final : public torch::cuda::CUDAPluggableAllocator::CUDAPluggableAllocator {
 public:
  Allocator() : CUDAPluggableAllocator(nullptr, nullptr) {}

  Blocks& blocks() { return blocks_; }

  std::string name() override { return "ebbflow"; }
  bool initialized() override { return devices_ > 0; }
  c10::DeleterFnPtr raw_deleter() const override { return delete_block; }

  void init(int device_count) override {
    devices_ = device_count;
    blocks_.never_caches = c10::utils::check_env("PYTORCH_NO_CUDA_MEMORY_CACHING") == true;
    watch_forks();
  }

  // Allocating and freeing

  c10::DataPtr allocate(std::size_t bytes) override {
    DeviceIndex device = c10::cuda::current_device();
    auto stream = c10::cuda::getCurrentCUDAStream(device);
    return own(blocks_.take(device, bytes, stream, is_lasting(stream)), device);
  }

#if EBBFLOW_TORCH >= 213
  c10::DataPtr allocateWithAddress(std::size_t bytes, void* address) override {
    if (bytes == 0) return allocate(0);
    auto stream = c10::cuda::getCurrentCUDAStream();
    Block block = blocks_.request(stream.device_index(), bytes, stream);
    block.address = address;
    blocks_.restore(block, blocks_.pools.route(block.device, stream));
    return own(block.address, block.device);
  }
#endif

  void* raw_alloc(std::size_t bytes) override { return allocate(bytes).release_context(); }

  void* raw_alloc_with_stream(std::size_t bytes, cudaStream_t stream) override {
    auto current = c10::cuda::getCurrentCUDAStream();
    return blocks_.take(current.device_index(), bytes, stream, stream == current && is_lasting(current));
  }

  void raw_delete(void* address) override {
    TORCH_CHECK(blocks_.give_back(address), "invalid device pointer: ", address);
  }

  // Memory from elsewhere, such as DLPack, is its owner's to protect.
  void recordStream(const c10::DataPtr& data, c10::cuda::CUDAStream stream) override {
    if (Offload::is_armed()) Offload::keep(data);
    blocks_.ledger.with(data.get(), [&](const Block& block, Lease& lease) {
      if (block.segments) return block.segments->mark(block, stream);
      if (block.device == stream.device_index() && block.stream == stream.stream() && is_lasting(stream)) return;
      check(table->mark(&lease, stream.device_index(), stream, is_lasting(stream)));
    });
  }

  void* getBaseAllocation(void* address, std::size_t* size) override {
    Block block = blocks_.at(address);
    if (block.segments) block = block.segments->segment_of(block);
    if (size) *size = block.rounded();
    return block.address;
  }

  // Limits and statistics

  void emptyCache(MempoolId_t only) override {
    only == MempoolId_t{0, 0} ? blocks_.empty_cache() : blocks_.empty_pool(only);
  }

  void enable(bool caching) override { blocks_.caches = caching; }
  bool isEnabled() const override { return blocks_.caches; }

  void setMemoryFraction(double fraction, DeviceIndex device) override {
    blocks_.fractions.set(checked(device), fraction);
  }

  double getMemoryFraction(DeviceIndex device) override { return blocks_.fractions.get(checked(device)); }

  void cacheInfo(DeviceIndex device, std::size_t* largest_block) override {
    std::uint64_t available = 0;
    check(table->available(checked(device), &available));
    *largest_block = std::max<std::size_t>(*largest_block, available);
  }

#if EBBFLOW_TORCH >= 210
  std::vector<caching::StreamSegmentSize> getExpandableSegmentSizes(DeviceIndex) override { return {}; }
#endif

  DeviceStats getDeviceStats(DeviceIndex device) override {
    return blocks_.ledger.stats(device, figures_of(checked(device)));
  }

  void resetAccumulatedStats(DeviceIndex device) override {
    getDeviceStats(device);
    blocks_.ledger.reset_totals(device);
  }

  void resetPeakStats(DeviceIndex device) override {
    check(table->reset_peaks(checked(device)));
    blocks_.ledger.reset_peaks(device);
  }

  // Graphs and private pools

  void beginAllocateToPool(DeviceIndex device, MempoolId_t id, PrivatePools::Filter filter) override {
    // A graph keeps the addresses that it captures.
    Offload::recall_all(checked(device));
    blocks_.pools.begin(device, id, std::move(filter));
    Offload::notice_capture(device);
  }

  void endAllocateToPool(DeviceIndex device, MempoolId_t id) override { blocks_.pools.end(device, id); }

  void releasePool(DeviceIndex device, MempoolId_t id) override { blocks_.release_pool(device, id); }
  int getPoolUseCount(DeviceIndex device, MempoolId_t id) override { return blocks_.pools.uses(device, id); }

#if EBBFLOW_TORCH >= 211
  void setUseOnOOM(DeviceIndex device, MempoolId_t id, bool use) override { blocks_.pools.set_spare(device, id, use); }

  void createOrIncrefPool(DeviceIndex device, MempoolId_t id, std::shared_ptr<CUDAAllocator> source) override {
    blocks_.pools.retain(checked(device), id, std::move(source));
  }
#else
  void setUseOnOOM(DeviceIndex device, MempoolId_t id) override { blocks_.pools.set_spare(device, id, true); }

  // The caller keeps `source` alive.
  void createOrIncrefPool(DeviceIndex device, MempoolId_t id, CUDAAllocator* source) override {
    blocks_.pools.retain(checked(device), id, {std::shared_ptr<void>(), source});
  }
#endif

#if EBBFLOW_TORCH >= 210
  void setNoSplit(DeviceIndex device, MempoolId_t id) override { blocks_.pools.stop_splitting(device, id); }
#endif

  bool checkPoolLiveAllocations(DeviceIndex device, MempoolId_t id, const std::unordered_set<void*>& live) override {
    std::vector<Block> blocks = blocks_in(device, id);
    return blocks.size() == live.size() &&
           std::all_of(blocks.begin(), blocks.end(), [&](const Block& block) { return live.count(block.address); });
  }

  std::shared_ptr<caching::AllocatorState> getCheckpointState(DeviceIndex device, MempoolId_t id) override {
    auto checkpoint = std::make_shared<Checkpoint>();
    checkpoint->pool = blocks_.pools.named(device, id).id;
    checkpoint->blocks = blocks_in(device, id);
    return checkpoint;
  }

  // Frees all of the pool's blocks, and brings those of the checkpoint back at their addresses.
  caching::CheckpointDelta setCheckpointPoolState(DeviceIndex device,
                                                  std::shared_ptr<caching::AllocatorState> state) override {
    auto checkpoint = std::dynamic_pointer_cast<Checkpoint>(state);
    TORCH_CHECK(checkpoint, "ebbflow: the checkpoint is another allocator's");
    Destination pool = blocks_.pools.named(device, checkpoint->pool);
    caching::CheckpointDelta delta;
    for (const Block& block : blocks_in(device, pool.id)) {
      blocks_.give_back(block.address);
      delta.ptrs_freed.push_back(block.address);
    }
    for (Block block : checkpoint->blocks) {
      blocks_.restore(block, pool);
      delta.dataptrs_allocd.push_back(own(block.address, device));
    }
    return delta;
  }

  // Snapshots

#if EBBFLOW_TORCH >= 211
  void recordHistory(bool enabled, CreateContextFn gatherer, std::size_t most_entries, RecordContext when, bool clear,
                     const std::vector<std::string>& skipped) override {
    unsigned skipped_actions = 0;
    for (const auto& name : skipped) skipped_actions |= 1u << records::parseTraceEntryAction(name);
    blocks_.history.configure(enabled, gatherer, most_entries, when, clear, skipped_actions);
  }

  caching::SnapshotInfo snapshot(MempoolId_t only, bool with_traces) override { return describe(only, with_traces); }
#else
  void recordHistory(bool enabled, CreateContextFn gatherer, std::size_t most, RecordContext when,
                     bool clear) override {
    blocks_.history.configure(enabled, gatherer, most, when, clear, 0);
  }

  caching::SnapshotInfo snapshot(MempoolId_t only) override { return describe(only, true); }
#endif

#if EBBFLOW_TORCH >= 210
  void setUserMetadata(const std::string& metadata) override { History::user_metadata = metadata; }
  std::string getUserMetadata() override { return History::user_metadata; }
#endif

#if EBBFLOW_TORCH >= 212
  Context getContextForPointer(const void* inside) override {
    auto found = blocks_.ledger.select([&](const Block& block) {
      return block.address <= inside && inside < static_cast<char*>(block.address) + block.rounded();
    });
    return found.empty() ? nullptr : found.front().context;
  }

  // The setting that rejects requests early has no effect here, so there is nothing to observe.
  void attachOomRejectionObserver(caching::OomRejectionObserver) override {}
#endif

#if EBBFLOW_TORCH >= 214
  bool supportsUserMetadata() override { return true; }

  void annotateMemory(const void* address, const std::string& metadata) override {
    Block block = blocks_.at(const_cast<void*>(address));
    Context context = blocks_.history.stack(RecordContext::ALLOC);
    std::string usual = std::exchange(History::user_metadata, metadata);
    blocks_.history.add(TraceEntry::ANNOTATE, block, block.bytes, context);
    History::user_metadata = std::move(usual);
  }
#endif

  bool isHistoryEnabled() override { return blocks_.history.enabled(); }
  void pushCompileContext(std::string& context) override { History::compile_contexts.push_back(context); }

  void popCompileContext() override {
    if (!History::compile_contexts.empty()) History::compile_contexts.pop_back();
  }

  void recordAnnotation(const std::vector<std::pair<std::string, std::string>>& metadata) override {
    if (blocks_.history.enabled()) blocks_.history.annotate(c10::cuda::current_device(), metadata);
  }

  void attachOutOfMemoryObserver(caching::OutOfMemoryObserver observer) override {
    blocks_.observe_failures(std::move(observer));
  }

  void attachAllocatorTraceTracker(records::AllocatorTraceTracker tracker) override {
    // Installing switches this off, but a program can set it afterwards.
    constexpr const char* kHook = "TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK";
    TORCH_CHECK(c10::utils::check_env(kHook) != true, "ebbflow's pages cannot be registered with NCCL: unset ", kHook);
    blocks_.history.attach(std::move(tracker));
  }

  // Other processes and devices

  caching::ShareableHandle shareIpcHandle(void* address) override {
    std::optional<caching::ShareableHandle> shared;
    std::string cause = "CUDA has no handle for its memory";
    blocks_.ledger.with(address, [&](const Block& block, Lease& lease) {
      if (!block.segments && !(shared = share_pages(&lease))) cause = table->last_error();
    });
    if (!shared) shared = share_allocation(address);
    TORCH_CHECK(shared, "ebbflow cannot share this tensor with another process: ", cause);
    return *shared;
  }

  std::shared_ptr<void> getIpcDevPtr(std::string handle) override {
    std::shared_ptr<void> memory = receive(c10::cuda::current_device(), handle);
    return memory ? memory : started_displaced().getIpcDevPtr(std::move(handle));
  }

  void enablePeerAccess(DeviceIndex device, DeviceIndex owner) override {
    check(table->grant_peer(owner, device));
    if (displaced->name() == "native") started_displaced().enablePeerAccess(device, owner);
  }

  // A plain copy between devices fails on mapped pages unless peer access is on.
  cudaError_t memcpyAsync(void* to, int to_device, const void* from, int from_device, std::size_t bytes,
                          cudaStream_t stream, bool peer_access) override {
    bool is_plain = peer_access || to_device == from_device;
    return is_plain ? cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream)
                    : cudaMemcpyPeerAsync(to, to_device, from, from_device, bytes, stream);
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
    return blocks_.ledger.select([&](const Block& block) { return block.device == device && block.pool == id; });
  }

  CUDAAllocator& started_displaced() {
    std::call_once(displaced_started_, [&] { displaced->init(devices_); });
    return *displaced;
  }

  caching::SnapshotInfo describe(MempoolId_t only, bool with_traces) {
    caching::SnapshotInfo snapshot{};
    auto& segments = snapshot.segments;
    for (DeviceIndex device = 0; device < devices_; ++device) {
      auto is_pooled = [&](const Block& block) { return block.device == device && !block.segments; };
      add_segments(device, blocks_.pools.all(device, false), blocks_.ledger.select(is_pooled), segments);
    }
    for (const auto& pool : blocks_.pools.dropped()) pool->describe(segments);
    auto elsewhere = [&](const SegmentInfo& segment) { return segment.owner_private_pool_id != only; };
    if (only != MempoolId_t{0, 0}) std::erase_if(segments, elsewhere);
    std::sort(segments.begin(), segments.end(), [](const auto& a, const auto& b) { return a.address < b.address; });
    if (with_traces) {
      snapshot.device_traces.resize(devices_);
      blocks_.history.copy_into(snapshot);
    }
    snapshot.config_metadata.max_split_size = SIZE_MAX;
    return snapshot;
  }

  std::atomic<int> devices_{0};
  std::once_flag displaced_started_;
  Blocks blocks_;
};

// Never destroyed, since tensors are freed until the very end.
Allocator* const instance = new Allocator;

// A deleter must not throw.
void delete_block(void* address) {
  if (!instance->blocks().give_back(address)) TORCH_WARN("ebbflow: ignoring the free of an unknown address ", address);
}

// The ledger is hashed by start, so any other address takes a look at every block. Rust cannot take an exception.
void find_block(void* inside, Question* question) noexcept {
  Ledger& ledger = instance->blocks().ledger;
  auto answer = [&](const Block& block, Lease& lease) { block.segments ? void() : table->answer(question, &lease); };
  if (ledger.with(inside, answer)) return;
  auto has = [&](const Block& it) { return it.address < inside && inside < static_cast<char*>(it.address) + it.bytes; };
  for (const Block& block : ledger.select(has)) ledger.with(block.address, answer);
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
#if EBBFLOW_TORCH >= 210
    c10::CachingAllocator::AcceleratorAllocatorConfig::instance();
#endif
    caching::CUDAAllocatorConfig::instance();
  } catch (const std::exception&) {
    // PyTorch meets the bad setting again at first use, and reports it as it always does.
  }

  ebbflow::table = table;
  table->set_finder(find_block);
  if (!displaced) displaced = current;
  caching::allocator.store(instance);
  c10::SetAllocator(c10::kCUDA, instance, 0);
  at::setHostAllocator(at::kCUDA, &PinnedAllocator::get());
  return 0;
}

C10_EXPORT int ebbflow_is_installed() { return ebbflow::caching::allocator.load() == ebbflow::instance; }

// Returns whether tensors may be offloaded from now on. If so, the caller reports each address that it gives out.
C10_EXPORT int ebbflow_allow_offloading() {
  using namespace ebbflow;
  if (!table->can_offload()) return 0;
  auto relocate = [](void* from, void* to) { instance->blocks().relocate(from, to); };
  Offload::connect(instance->blocks().ledger, delete_block, relocate);
  return 1;
}

C10_EXPORT void ebbflow_keep_storage(c10::StorageImpl* storage) noexcept {
  if (storage) ebbflow::Offload::give_out(ebbflow::Holder::data_of(*storage), ebbflow::Offload::kIfAllFits);
}

// Host pages cannot be exported.
C10_EXPORT void ebbflow_keep_on_device(c10::StorageImpl* storage) noexcept {
  ebbflow::Offload::keep_on_device(*storage);
}

C10_EXPORT void ebbflow_keep_tensor(c10::TensorImpl* tensor) noexcept {
  ebbflow_keep_storage(tensor->unsafe_storage().unsafeGetStorageImpl());
}

C10_EXPORT void* ebbflow_identity_of(c10::StorageImpl* storage) noexcept {
  return ebbflow::Offload::identity_of(*storage);
}

C10_EXPORT int ebbflow_offloading(int device, std::uint64_t* written_back, std::uint64_t* fetched) {
  return ebbflow::table->offloading(device, written_back, fetched);
}
}
