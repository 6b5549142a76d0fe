#include "snapshot/pool.h"

#include <algorithm>

namespace shardkeep {
namespace {

// For the files' headers and their last blocks, which are not full.
constexpr std::size_t kSpareBlocks = 8;
constexpr std::size_t kBlocksPerSpare = 64;

constexpr std::size_t kLeastBlocks = 2;
constexpr std::size_t kBlocksPerUpdate = 32;
constexpr std::size_t kLeastFairBytes = std::size_t{16} << 20;
constexpr std::size_t kFairBytesIfUnknown = std::size_t{4} << 30;

}  // namespace

std::size_t fair_pool_bytes(std::optional<std::uint64_t> available, int ranks, std::size_t held) {
  if (!available) return kFairBytesIfUnknown;
  return std::max(kLeastFairBytes, (*available / std::max(ranks, 1) + held) / 2);
}

Pool::~Pool() {
  if (lender_ != nullptr) {
    lender_->take_back(free_);
  } else {
    for (std::byte* block : free_) unmap_blocks(block, kBlockBytes);
  }
}

void Pool::pin(Device& device, std::size_t bytes) {
  const std::size_t full = bytes / kBlockBytes;
  const std::size_t wanted = full + full / kBlocksPerSpare + kSpareBlocks;
  std::unique_lock lock(mutex_);
  if (lender_ == nullptr) lender_ = &device;
  if (wanted <= most_wanted_) return;
  update_limit();
  const std::size_t held = allocated_;
  const std::size_t goal = std::max(held, std::min(limit_blocks_, wanted));
  lock.unlock();
  const std::vector<std::byte*> blocks = borrow(goal - held, held > 0);
  lock.lock();
  free_.insert(free_.end(), blocks.begin(), blocks.end());
  allocated_ += blocks.size();
  most_wanted_ = wanted;
  freed_.notify_all();
}

std::vector<std::byte*> Pool::borrow(std::size_t count, bool may_get_none) const {
  for (;; count /= 2) {
    try {
      return lender_->lend_blocks(count);
    } catch (const Error&) {
      if (!ask_for_limit_ || (!may_get_none && count / 2 < kLeastBlocks)) throw;
    }
  }
}

void Pool::update_limit() {
  if (ask_for_limit_) limit_blocks_ = ask_for_limit_(allocated_ * kBlockBytes) / kBlockBytes;
  next_update_ = allocated_ + kBlocksPerUpdate;
}

bool Pool::is_pinned() const {
  const std::lock_guard lock(mutex_);
  return lender_ != nullptr;
}

void Pool::leave_room(std::size_t bytes) {
  const std::lock_guard lock(mutex_);
  left_blocks_ = bytes / kBlockBytes;
  for (; allocated_ > most_blocks() && !free_.empty(); --allocated_) {
    unmap_blocks(free_.back(), kBlockBytes);
    free_.pop_back();
  }
}

std::size_t Pool::room() {
  const std::lock_guard lock(mutex_);
  update_limit();
  return most_blocks() * kBlockBytes;
}

Blocks Pool::lend(std::size_t bytes) {
  if (bytes < kBlockBytes) return make_blocks(bytes);
  const std::size_t count = (bytes + kBlockBytes - 1) / kBlockBytes;
  const auto moved = std::make_shared<std::size_t>();
  // The rest is not kept, since the job may never save from this pool.
  Blocks piece(map_blocks(count * kBlockBytes), [this, count, moved](std::byte* first) {
    for (std::size_t i = 0; i < *moved; ++i) give_back(first + i * kBlockBytes);
    unmap_blocks(first + *moved * kBlockBytes, (count - *moved) * kBlockBytes);
  });
  const std::lock_guard lock(mutex_);
  for (; *moved < count && !free_.empty(); ++*moved, free_.pop_back()) {
    move_block(free_.back(), piece.get() + *moved * kBlockBytes);
  }
  return piece;
}

std::size_t Pool::most_blocks() const {
  return std::min(limit_blocks_,
                  std::max(limit_blocks_, left_blocks_ + kLeastBlocks) - left_blocks_);
}

Pool::Block Pool::take(std::chrono::milliseconds patience) {
  std::unique_lock lock(mutex_);
  const bool would_grow = free_.empty() && lender_ == nullptr;
  if (would_grow && allocated_ >= next_update_) update_limit();
  if (would_grow && allocated_ < most_blocks()) {
    free_.push_back(map_blocks(kBlockBytes));
    ++allocated_;
  }
  if (!freed_.wait_for(lock, patience, [&] { return !free_.empty(); })) return nullptr;
  Block block(free_.back(), [this](std::byte* used) { give_back(used); });
  free_.pop_back();
  return block;
}

void Pool::give_back(std::byte* block) {
  const std::lock_guard lock(mutex_);
  free_.push_back(block);
  freed_.notify_one();
}

}  // namespace shardkeep
