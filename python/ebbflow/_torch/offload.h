// Tells the pool's offloader of PyTorch's operators while it is armed, and lets it point storages at other blocks.
//
// The outermost operator on a thread is one operation. It has every storage that it or those within it are given or
// return, and only those that no operation has can move.
#pragma once

#include <ATen/core/ivalue.h>
#include <c10/util/SmallVector.h>

#include "gil.h"
#include "holder.h"
#include "ledger.h"
#include "operators.h"
#include "threads.h"

namespace ebbflow {

class Offload {
 public:
  using Relocate = void (*)(void* from, void* to);

  static void connect(Ledger& ledger, c10::DeleterFnPtr deleter, Relocate relocate) {
    ledger_ = &ledger, deleter_ = deleter, relocate_ = relocate;
    static const Front front{
        []() noexcept { follow_pool(); },
        [](c10::StorageImpl* storage) noexcept { return new Holder(*storage, deleter_); },
        [](Holder* holder) noexcept { spent_.push(holder); },
        [](Holder* holder) noexcept { return holder->open() ? &ledger_->find(holder->address())->lease : nullptr; },
        [](Holder* holder, void* address) noexcept {
          if (address != holder->address()) relocate_(holder->address(), address);
          holder->close(address);
        },
        [](Holder* holder) noexcept { return holder->watch(); },
        [](Holder* holder) noexcept { return holder->unwatch(); },
    };
    table->connect_offloading(&front);
  }

  static bool is_armed() { return is_armed_.load(std::memory_order_relaxed); }

  // Allocates as a part of this thread's operation, if it has one.
  static Status alloc(const Request& request, Lease* lease, void** address) {
    DeviceIndex device = request.device;
    if (forked) return table->alloc(&request, lease, address);
    // Any request needs it, since the pool cannot have second copies dropped during another thread's.
    Turn turn(device);
    if (thread_.kernels == 0 || thread_.foreign > 0 || request.arena || !is_at_home(device)) {
      return table->alloc(&request, lease, address);
    }
    report({});
    if (!thread_.operation) return table->alloc(&request, lease, address);
    return table->alloc_for(thread_.operation, &request, lease, address);
  }

  // How far to go to have a block on the device before it is left where it is.
  enum Recall { kNever, kIfAllFits, kMakingRoom };

  // Leaves a block where it is for good. Blocks the host until its last move is done.
  static void keep(const c10::DataPtr& data, Recall recall = kNever) {
    if (forked || !is_on_a_gpu(data)) return;
    if (!is_armed_) {
      ledger_->keep(data.get());
      // It may have been armed meanwhile.
      if (!is_armed_) return;
    }
    WithoutGil released;
    Turn turn(data.device().index());
    if (Entry* entry = ledger_->find(data.get()); entry && !entry->block.segments && recall != kNever && may_recall()) {
      table->recall(data.device().index(), &entry->lease, recall == kMakingRoom);
    }
    if (Entry* entry = ledger_->keep(data.get()); entry && !entry->block.segments) table->keep(&entry->lease);
  }

  // The same for one whose taker is about to work on the current stream.
  static void give_out(const c10::DataPtr& data, Recall recall) {
    keep(data, recall);
    // Moves that waited for a collective's own stream could deadlock.
    if (!is_armed() || forked || !is_on_a_gpu(data) || thread_.collectives > 0) return;
    auto stream = notice_stream(data.device().index());
    if (is_lasting(stream)) return;
    // No move can wait for this one later, so the free does.
    ledger_->with(data.get(), [&](const Block& block, Lease& lease) {
      if (!block.segments) table->mark(&lease, stream.device_index(), stream, false);
    });
  }

  // Once a capture has been announced and before it begins, so that no free makes its stream wait.
  static void notice_capture(DeviceIndex device) {
    if (is_armed() && !forked) notice_stream(device);
  }

  // Like `keep`, for one that has to be on the device. No operator has seen the first to overflow yet.
  static void keep_on_device(c10::StorageImpl& storage) {
    const c10::DataPtr& data = Holder::data_of(storage);
    if (is_armed() && !forked && is_on_a_gpu(data) && may_recall()) {
      WithoutGil released;
      Turn turn(data.device().index());
      follow(storage);
    }
    keep(data, kMakingRoom);
  }

  // What to compare in place of a storage's address, which may pass to another. Asking leaves no trace.
  static void* identity_of(c10::StorageImpl& storage) {
    const c10::DataPtr& data = Holder::data_of(storage);
    if (forked || !is_on_a_gpu(data)) return data.get();
    Turn turn(data.device().index());
    // Only a block that is kept can have a second storage.
    Entry* entry = ledger_->find(data.get());
    return entry && !entry->block.is_kept ? &storage : data.get();
  }

  // Brings all back, if they fit.
  static void recall_all(DeviceIndex device) {
    if (!is_armed() || forked || !may_recall()) return;
    WithoutGil released;
    Turn turn(device);
    table->recall(device, nullptr, false);
  }

 private:
  // A device's storages are read and changed only with this. Its holder may need the GIL, and an out-of-memory
  // handler may run operators.
  class Turn {
   public:
    explicit Turn(DeviceIndex device) : lock_(mutexes_[device], std::try_to_lock) {
      if (lock_) return;
      WithoutGil released;
      lock_.lock();
    }

    ~Turn() {
      while (Holder* holder = spent_.pop()) delete holder;
    }

   private:
    inline static std::array<std::recursive_mutex, 128> mutexes_;
    std::unique_lock<std::recursive_mutex> lock_;
  };

  struct Thread {
    // The operators that it is in. Collectives count as foreign too.
    int kernels, foreign, collectives;
    // Of the outermost kernel. The operation begins with its first tensor or block on a GPU.
    std::uint64_t name;
    bool may_move;
    // Whether it runs Python code, which may hand whatever it has to a kernel that is not seen.
    bool may_write_all;
    std::optional<DeviceIndex> device;
    cudaStream_t stream;
    Operation* operation;
  };

  struct Call : at::ObserverContext {
    explicit Call(Operator::Kind kind) : kind(kind) {}
    Operator::Kind kind;
  };

  struct Argument {
    c10::StorageImpl* storage;
    bool writes;
  };

  using Arguments = c10::SmallVector<Argument, 8>;

  static c10::cuda::CUDAStream notice_stream(DeviceIndex device) {
    auto stream = c10::cuda::getCurrentCUDAStream(device);
    WithoutGil released;
    Turn turn(device);
    table->notice_stream(device, stream, is_lasting(stream));
    return stream;
  }

  // Memory from elsewhere may name no device.
  static bool is_on_a_gpu(const c10::DataPtr& data) { return data.device().is_cuda() && data.device().index() >= 0; }

  static bool may_recall() { return thread_.kernels == 0 && Threads::are_clear(); }

  // Adds or removes the hook, as the pools ask.
  static void follow_pool() {
    static std::mutex mutex;
    static at::CallbackHandle hook;
    std::lock_guard lock(mutex);
    bool wanted = table->is_offloading();
    if (is_armed_.exchange(wanted) == wanted) return;
    if (!wanted) return at::removeCallback(hook);
    Threads::doubt_all();
    at::RecordFunctionCallback callback(enter, leave);
    callback.needsInputs(true).needsOutputs(true);
    hook = at::addGlobalCallback(callback.scopes({at::RecordScope::FUNCTION, at::RecordScope::BACKWARD_FUNCTION}));
  }

  static std::unique_ptr<at::ObserverContext> enter(const at::RecordFunction& call) {
    if (forked) return nullptr;
    const Operator& facts = Operator::of(call);
    if (facts.kind == Operator::kTransparent) return nullptr;
    if (facts.kind != Operator::kKernel) {
      thread_.foreign += 1;
    } else if (thread_.kernels++ == 0) {
      thread_.name = facts.name;
      // Python lets go of the GIL to call an operator. An extension does not, and may have addresses in hand.
      thread_.may_move = Threads::are_clear() && !WithoutGil::is_held();
      thread_.may_write_all = c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::Python);
    }
    Arguments arguments;
    c10::ArrayRef<const c10::IValue> inputs = last(call.inputs(), call.num_inputs());
    for (std::size_t at = 0; at < inputs.size() && !facts.is_factory; ++at) {
      gather(inputs[at], at < facts.writes.size() && facts.writes[at], arguments);
    }
    see(arguments);
    thread_.collectives += facts.kind == Operator::kCollective;
    return std::make_unique<Call>(facts.kind);
  }

  static void leave(const at::RecordFunction& call, at::ObserverContext* context) {
    if (!context || forked) return;
    Operator::Kind kind = static_cast<Call*>(context)->kind;
    thread_.collectives -= kind == Operator::kCollective;
    Arguments results;
    c10::ArrayRef<const c10::IValue> stack(call.outputs().data(), call.outputs().size());
    for (const c10::IValue& output : last(stack, call.num_outputs())) gather(output, false, results);
    see(results);
    if (kind != Operator::kKernel) {
      thread_.foreign -= 1;
    } else if (--thread_.kernels == 0) {
      if (Operation* operation = std::exchange(thread_.operation, nullptr)) {
        Turn turn(*thread_.device);
        table->end_operation(operation);
      }
      thread_.device.reset();
    }
  }

  // A boxed call, as from TorchScript or `torch.func`, shows its whole stack. The operator's own values are on top.
  static c10::ArrayRef<const c10::IValue> last(c10::ArrayRef<const c10::IValue> stack, std::size_t count) {
    return stack.slice(stack.size() - std::min(stack.size(), count));
  }

  static void gather(const c10::IValue& value, bool writes, Arguments& found) {
    if (value.isList()) {
      for (const c10::IValue& element : value.toListRef()) gather(element, writes, found);
    } else if (value.isTensor() && value.toTensor().key_set().has_backend(c10::BackendComponent::CUDABit)) {
      c10::StorageImpl* storage = value.toTensor().unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
      // A sparse tensor or a wrapper, whose parts a kernel may read unseen.
      if (!storage) thread_.may_move = false;
      if (value.toTensor().key_set().has(c10::DispatchKey::Python)) thread_.may_write_all = true;
      if (storage && storage->device_type() == c10::kCUDA) found.push_back({storage, writes});
    }
  }

  // Whether the operation is on this device's current stream. The first that is asked about becomes its own.
  static bool is_at_home(DeviceIndex device) {
    cudaStream_t stream = c10::cuda::getCurrentCUDAStream(device);
    if (!thread_.device) thread_.device = device, thread_.stream = stream;
    return thread_.device == device && thread_.stream == stream;
  }

  static void see(const Arguments& arguments) {
    Arguments movable;
    for (const Argument& argument : arguments) {
      const c10::DataPtr& data = Holder::data_of(*argument.storage);
      if (!is_on_a_gpu(data)) continue;
      bool is_ours = thread_.foreign == 0 && is_at_home(data.device().index());
      if (argument.storage->sym_nbytes().maybe_as_int().value_or(0) <= std::int64_t{kLargestSmall}) continue;
      is_ours ? movable.push_back(argument) : give_out(data, WithoutGil::is_held() ? kNever : kIfAllFits);
    }
    if (!thread_.device || (thread_.operation && thread_.may_move && movable.empty())) return;
    Turn turn(*thread_.device);
    c10::SmallVector<Use, 8> uses;
    for (const Argument& argument : movable) {
      if (std::uint64_t id = follow(*argument.storage)) uses.push_back({id, argument.writes || thread_.may_write_all});
    }
    report(uses);
  }

  // Zero if it stays put.
  static std::uint64_t follow(c10::StorageImpl& storage) {
    const c10::DataPtr& data = Holder::data_of(storage);
    // Another owner shows that the address has got out.
    bool is_owner = data.get_deleter() == deleter_ || c10::impl::cow::is_cow_data_ptr(data);
    Entry* entry = is_owner ? ledger_->find(data.get()) : ledger_->keep(data.get());
    if (!entry || entry->block.segments) return 0;
    if (!entry->block.is_kept) return table->follow(&entry->lease, entry->block.stream, &storage);
    table->keep(&entry->lease);
    return 0;
  }

  static void report(c10::ArrayRef<Use> uses) {
    if (thread_.operation) return table->add_uses(thread_.operation, uses.data(), uses.size(), thread_.may_move);
    auto stream = c10::cuda::getCurrentCUDAStream(*thread_.device);
    Start start{static_cast<std::uint32_t>(*thread_.device), is_lasting(stream), thread_.may_move, stream, thread_.name};
    table->begin_operation(&start, uses.data(), uses.size(), &thread_.operation);
  }

  inline static SpentHolders spent_;
  inline static Ledger* ledger_;
  inline static c10::DeleterFnPtr deleter_;
  inline static Relocate relocate_;
  inline static std::atomic<bool> is_armed_{false};
  inline static thread_local Thread thread_;
};

}  // namespace ebbflow
