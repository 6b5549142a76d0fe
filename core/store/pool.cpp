#include "store/pool.h"

#include <sys/mman.h>

#include "base/error.h"

namespace shardkeep {
namespace {

std::byte* allocate_block() {
  void* block = ::mmap(nullptr, Pool::kBlockBytes, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (block == MAP_FAILED) {
    throw Error(SK_ERROR_INTERNAL, "no memory for the snapshot; lower checkpoint.pool_mib");
  }
  // After a DataLoader's fork, each page would be copied again on the next save's first write.
  ::madvise(block, Pool::kBlockBytes, MADV_DONTFORK);
  return static_cast<std::byte*>(block);
}

}  // namespace

Pool::~Pool() {
  for (std::byte* block : free_) ::munmap(block, kBlockBytes);
}

Pool::Block Pool::take(std::chrono::milliseconds patience) {
  std::unique_lock lock(mutex_);
  if (free_.empty() && allocated_ < limit_blocks_) {
    free_.push_back(allocate_block());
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
