// The memory that snapshots are copied into.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "device/device.h"
#include "system/memory.h"

namespace shardkeep {

// A rank's limit, such that the pools of a host's ranks leave half of the memory that would be
// available without them. The others are taken to hold as much as this one.
std::size_t fair_pool_bytes(std::optional<std::uint64_t> available, int ranks, std::size_t held);

// Grows up to its limit and keeps its blocks, so that only the first save pays for page faults.
// Thread-safe. Outlives its blocks.
class Pool {
 public:
  // Goes back to the pool when destroyed.
  using Block = std::unique_ptr<std::byte, std::function<void(std::byte*)>>;

  // The limit in bytes, given how many the pool has.
  using Limit = std::function<std::size_t(std::size_t held)>;

  explicit Pool(std::size_t limit_bytes) : limit_blocks_(limit_bytes / kBlockBytes) {}
  // Asks now and then while it grows, and makes do with less if that much cannot be pinned.
  explicit Pool(Limit limit) : ask_for_limit_(std::move(limit)) {}
  ~Pool();
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;

  // Gets pinned blocks for a snapshot of this size, and from then on grows in no other way, since
  // pinning waits for the device. For the trainer's thread, and a pool that no one has taken from.
  void pin(Device& device, std::size_t bytes);

  bool is_pinned() const;

  // From now on it leaves this much of its limit to others, but keeps enough to go on with. For a
  // pool that is not pinned.
  void leave_room(std::size_t bytes);

  // For a load, while no save uses a pool that is not pinned: the most bytes that it may take, and
  // some of them in one piece. That is made of the free blocks, as far as they go.
  std::size_t room();
  Blocks lend(std::size_t bytes);

  // Null if none came free within `patience`.
  Block take(std::chrono::milliseconds patience);

 private:
  void give_back(std::byte* block);
  void update_limit();
  std::size_t most_blocks() const;
  std::vector<std::byte*> borrow(std::size_t count, bool may_get_none) const;

  const Limit ask_for_limit_;
  mutable std::mutex mutex_;
  std::size_t limit_blocks_ = 0;
  std::size_t left_blocks_ = 0;  // to others
  std::size_t next_update_ = 0;  // when it has this many blocks
  std::size_t most_wanted_ = 0;  // by a call of `pin` that has succeeded
  std::condition_variable freed_;
  std::vector<std::byte*> free_;
  std::size_t allocated_ = 0;
  Device* lender_ = nullptr;
};

}  // namespace shardkeep
