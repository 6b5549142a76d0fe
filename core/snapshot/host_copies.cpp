#include "snapshot/host_copies.h"

#include <algorithm>

#include "base/thread.h"
#include "system/memory.h"

namespace shardkeep {
namespace {

constexpr std::size_t kMostThreads = 8;
constexpr std::size_t kLeastSharedBytes = 16 << 10;
// Some milliseconds of work, beside which starting a thread costs little.
constexpr std::size_t kBytesPerThread = 128 << 20;

}  // namespace

std::size_t count_spare_cores(int ranks_on_host) {
  const std::size_t own = std::thread::hardware_concurrency() / ranks_on_host;
  return std::clamp<std::size_t>(own, 1, kMostThreads) - 1;
}

void HostCopies::add(std::byte* to, std::span<const std::byte> from) {
  if (helpers_ == 0 || from.size() < kLeastSharedBytes) {
    return copy_past_cache(to, from.data(), from.size());
  }
  copies_.push_back({to, from});
  bytes_ += from.size();
}

bool HostCopies::are_enough() const {
  return copies_.empty() || bytes_ >= (helpers_ + 1) * kBytesPerThread;
}

void HostCopies::finish() {
  share_out(copies_, std::min(helpers_, bytes_ / kBlockBytes),
            [](const Copy& one) { copy_past_cache(one.to, one.from.data(), one.from.size()); });
  copies_.clear();
  bytes_ = 0;
}

}  // namespace shardkeep
