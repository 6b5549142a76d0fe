// The memory that snapshots are copied into.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "base/memory.h"
#include "device/device.h"

namespace shardkeep {

// Grows up to its limit and keeps its blocks, so that only the first save pays for page faults.
// Thread-safe. Outlives its blocks.
class Pool {
 public:
  // Goes back to the pool when destroyed.
  using Block = std::unique_ptr<std::byte, std::function<void(std::byte*)>>;

  explicit Pool(std::size_t limit_bytes) : limit_blocks_(limit_bytes / kBlockBytes) {}
  ~Pool();
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;

  // Gets pinned blocks for a snapshot of this size, and from then on grows in no other way, since
  // pinning waits for the device. For the trainer's thread, and a pool that no one has taken from.
  void pin(Device& device, std::size_t bytes);

  bool is_pinned() const;

  // Null if none came free within `patience`.
  Block take(std::chrono::milliseconds patience);

 private:
  void give_back(std::byte* block);

  const std::size_t limit_blocks_;
  mutable std::mutex mutex_;
  std::condition_variable freed_;
  std::vector<std::byte*> free_;
  std::size_t allocated_ = 0;
  Device* lender_ = nullptr;
};

}  // namespace shardkeep
