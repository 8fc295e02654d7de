// The books of a `MemPool` that has an allocator of its own, or that must not split.
//
// Such memory is registered with other libraries a segment at a time, so it cannot be gathered or moved. It is cut up
// as programs expect of PyTorch: the same segment sizes, and reuse only by the stream that a segment was made for.
#pragma once

#include <c10/cuda/CUDAGuard.h>

#include <map>
#include <set>
#include <tuple>

#include "ledger.h"

namespace ebbflow {

// No method calls the allocator, which may take the GIL.
class SegmentPool {
 public:
  // With no `source`, segments come from `cudaMalloc`.
  SegmentPool(DeviceIndex device, MempoolId_t id, std::shared_ptr<caching::CUDAAllocator> source)
      : device(device), id(id), source(std::move(source)) {}

  const DeviceIndex device;
  const MempoolId_t id;
  const std::shared_ptr<caching::CUDAAllocator> source;
  std::atomic<bool> splits{true};

  static std::size_t segment_size(const Block& block) {
    constexpr std::size_t kMiB = 1 << 20;
    if (block.is_large() && block.rounded() < 10 * kMiB) return 20 * kMiB;
    return (block.rounded() + 2 * kMiB - 1) / (2 * kMiB) * (2 * kMiB);
  }

  // Places `block` in free memory, at its address if it has one. Returns whether there was room.
  bool take(Block& block) {
    std::lock_guard lock(mutex_);
    if (block.address) return take_at(block);
    auto hole = holes_.lower_bound({block.stream, block.is_large(), block.rounded(), 0, nullptr});
    if (hole == holes_.end()) return false;
    auto [stream, large, size, number, address] = *hole;
    if (stream != block.stream || large != block.is_large()) return false;
    block.address = address;
    return take_at(block);
  }

  // Places `block` at the start of a new segment.
  void add(const Block& memory, Block& block) {
    std::lock_guard lock(mutex_);
    auto segment = std::make_shared<Segment>(Segment{memory, block.is_large(), segments_made_++});
    open_hole(pieces_.emplace(start_of(memory), Piece(segment, memory.bytes)).first);
    block.address = memory.address;
    take_at(block);
  }

  void mark(const Block& block, c10::cuda::CUDAStream stream) {
    if (stream.device_index() == device && stream.stream() == block.stream) return;
    // A captured use only has to outlast its capture, and the stream may be gone by then.
    bool captured = is_capturing(stream);
    std::lock_guard lock(mutex_);
    Piece& piece = pieces_.at(start_of(block));
    piece.marked = true;
    if (!captured && std::count(piece.users.begin(), piece.users.end(), stream) == 0) piece.users.push_back(stream);
  }

  // A marked block comes free at a later `poll`.
  void give_back(const Block& block) {
    std::lock_guard lock(mutex_);
    auto piece = pieces_.find(start_of(block));
    piece->second.state = State::kWaiting;
    piece->second.marked ? waiting_.push_back(piece) : make_free(piece);
  }

  // Fences the users of freed blocks, and frees those whose fences have passed. No capture may be under way.
  void poll() {
    std::lock_guard lock(mutex_);
    std::erase_if(waiting_, [&](Place piece) {
      if (!is_idle(piece->second)) return false;
      make_free(piece);
      return true;
    });
  }

  // Blocks the host until the fences that `poll` has made have passed.
  void wait() {
    std::vector<Event> events;
    std::unique_lock lock(mutex_);
    for (Place piece : waiting_) events.insert(events.end(), piece->second.events.begin(), piece->second.events.end());
    lock.unlock();
    for (const Event& event : events) succeeded(cudaEventSynchronize(event.get()));
  }

  // Takes the wholly free segments off the books.
  std::vector<Block> remove_unused() {
    std::lock_guard lock(mutex_);
    std::vector<Block> unused;
    std::erase_if(holes_, [&](const Hole& hole) {
      auto piece = pieces_.find(std::get<char*>(hole));
      if (piece->second.size != piece->second.segment->memory.bytes) return false;
      unused.push_back(piece->second.segment->memory);
      pieces_.erase(piece);
      return true;
    });
    return unused;
  }

  bool is_empty() {
    std::lock_guard lock(mutex_);
    return pieces_.empty();
  }

  Block segment_of(const Block& block) {
    std::lock_guard lock(mutex_);
    return pieces_.at(start_of(block)).segment->memory;
  }

  void describe(std::vector<SegmentInfo>& segments) {
    std::lock_guard lock(mutex_);
    for (const auto& [address, piece] : pieces_) {
      if (address == start_of(piece.segment->memory)) describe(*piece.segment, segments.emplace_back());
      SegmentInfo& segment = segments.back();
      auto& block = segment.blocks.emplace_back();
      block.size = piece.size;
      block.requested_size = piece.requested;
      block.allocated = piece.state == State::kLive;
      block.active = piece.state != State::kFree;
      block.context_when_allocated = piece.context;
      segment.allocated_size += block.allocated ? block.size : 0;
      segment.active_size += block.active ? block.size : 0;
      segment.requested_size += block.requested_size;
    }
  }

 private:
  using Event = std::shared_ptr<CUevent_st>;
  enum class State { kFree, kLive, kWaiting };

  struct Segment {
    Block memory;
    bool large;
    int number;
  };

  struct Piece {
    Piece(std::shared_ptr<Segment> segment, std::size_t size) : segment(std::move(segment)), size(size) {}

    std::shared_ptr<Segment> segment;
    std::size_t size, requested = 0;
    State state = State::kFree;
    bool marked = false;
    Context context;
    std::vector<c10::cuda::CUDAStream> users;  // not fenced yet
    std::vector<Event> events;
  };

  using Place = std::map<char*, Piece>::iterator;
  // Ties go by the segment's number before the address, so that ranks which ask alike get the same offsets.
  using Hole = std::tuple<cudaStream_t, bool, std::size_t, int, char*>;

  static char* start_of(const Block& block) { return static_cast<char*>(block.address); }

  static Hole hole_of(Place piece) {
    const Segment& segment = *piece->second.segment;
    return {segment.memory.stream, segment.large, piece->second.size, segment.number, piece->first};
  }

  // A template, since only later releases number their segments.
  static void describe(const Segment& segment, auto& info) {
    info.device = segment.memory.device;
    info.address = reinterpret_cast<std::size_t>(segment.memory.address);
    info.total_size = segment.memory.bytes;
    info.stream = segment.memory.stream;
    info.is_large = segment.large;
    info.owner_private_pool_id = segment.memory.pool;
    info.context_when_allocated = segment.memory.context;
    if constexpr (requires { info.registration_counter; }) info.registration_counter = segment.number;
  }

  // A stream that cannot be fenced keeps the block out of use.
  static bool is_idle(Piece& piece) {
    std::erase_if(piece.users, [&](c10::cuda::CUDAStream user) {
      try {
        c10::cuda::CUDAGuard guard(user.device_index());
        cudaEvent_t made = nullptr;
        if (!succeeded(cudaEventCreateWithFlags(&made, cudaEventDisableTiming))) return false;
        piece.events.emplace_back(made, cudaEventDestroy);
        return succeeded(cudaEventRecord(made, user));
      } catch (const c10::Error&) {
        return false;
      }
    });
    std::erase_if(piece.events, [](const Event& event) { return succeeded(cudaEventQuery(event.get())); });
    return piece.users.empty() && piece.events.empty();
  }

  void open_hole(Place piece) { holes_.insert(hole_of(piece)); }

  // Cuts a piece after `size` bytes, and returns the second part.
  Place cut(Place piece, std::size_t size) {
    Piece rest(piece->second.segment, piece->second.size - size);
    piece->second.size = size;
    return pieces_.emplace(piece->first + size, std::move(rest)).first;
  }

  bool take_at(const Block& block) {
    char* start = start_of(block);
    Place piece = pieces_.upper_bound(start);
    if (piece == pieces_.begin()) return false;
    --piece;
    char* end = piece->first + piece->second.size;
    if (piece->second.state != State::kFree || start + block.rounded() > end) return false;
    holes_.erase(hole_of(piece));
    if (piece->first < start) {
      piece = cut(piece, start - piece->first);
      open_hole(std::prev(piece));
    }
    // What is left of a large segment has to be enough for a large block.
    std::size_t rest = piece->second.size - block.rounded();
    if (splits && rest > (piece->second.segment->large ? kLargestSmall : 0)) open_hole(cut(piece, block.rounded()));
    piece->second.state = State::kLive;
    piece->second.requested = block.bytes;
    piece->second.context = block.context;
    return true;
  }

  void make_free(Place piece) {
    piece->second = Piece(piece->second.segment, piece->second.size);
    auto joins = [&](Place other) {
      return other->second.segment == piece->second.segment && other->second.state == State::kFree;
    };
    if (Place next = std::next(piece); next != pieces_.end() && joins(next)) {
      holes_.erase(hole_of(next));
      piece->second.size += next->second.size;
      pieces_.erase(next);
    }
    if (piece != pieces_.begin() && joins(std::prev(piece))) {
      Place before = std::prev(piece);
      holes_.erase(hole_of(before));
      before->second.size += piece->second.size;
      pieces_.erase(std::exchange(piece, before));
    }
    open_hole(piece);
  }

  std::mutex mutex_;
  std::map<char*, Piece> pieces_;
  std::set<Hole> holes_;
  std::vector<Place> waiting_;
  int segments_made_ = 0;
};

}  // namespace ebbflow
