#include "store/pool.h"

#include <algorithm>

namespace shardkeep {
namespace {

// For the files' headers and their last blocks, which are not full.
constexpr std::size_t kSpareBlocks = 8;
constexpr std::size_t kBlocksPerSpare = 64;

}  // namespace

Pool::~Pool() {
  if (lender_ != nullptr) {
    lender_->take_back(free_);
  } else {
    for (std::byte* block : free_) unmap_blocks(block, kBlockBytes);
  }
}

void Pool::pin(Device& device, std::size_t bytes) {
  const std::size_t full = bytes / kBlockBytes;
  const std::size_t wanted = std::min(limit_blocks_, full + full / kBlocksPerSpare + kSpareBlocks);
  std::unique_lock lock(mutex_);
  if (lender_ == nullptr) lender_ = &device;
  if (wanted <= allocated_) return;
  const std::size_t missing = wanted - allocated_;
  lock.unlock();
  const std::vector<std::byte*> blocks = lender_->lend_blocks(missing);
  lock.lock();
  free_.insert(free_.end(), blocks.begin(), blocks.end());
  allocated_ = wanted;
  freed_.notify_all();
}

bool Pool::is_pinned() const {
  const std::lock_guard lock(mutex_);
  return lender_ != nullptr;
}

Pool::Block Pool::take(std::chrono::milliseconds patience) {
  std::unique_lock lock(mutex_);
  if (free_.empty() && allocated_ < limit_blocks_ && lender_ == nullptr) {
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
