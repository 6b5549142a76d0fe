#include "ops/job/claims.h"

#include "base/thread.h"

namespace shardkeep {
namespace {

// Each takes a descriptor, and a sweep may save to a new directory for each trial.
constexpr std::size_t kMostClaims = 8;

}  // namespace

Claims::~Claims() {
  {
    const std::lock_guard lock(mutex_);
    is_over_ = true;
  }
  ended_.notify_all();
  if (thread_.joinable()) thread_.join();
  while (!held_.empty()) held_.pop_front();
}

Claims::Outcome Claims::claim(const Path& directory) {
  const std::lock_guard lock(mutex_);
  const auto is_there = [&](const auto& claim) { return claim->directory() == directory; };
  held_.remove_if([&](const auto& claim) { return is_there(claim) && !claim->is_intact(); });
  if (std::any_of(held_.begin(), held_.end(), is_there)) return {};
  try {
    held_.emplace_front(store_->claim(directory))->beat(abridge(coordinator_->status()));
  } catch (const Error& error) {
    if (error.code() != SK_ERROR_IO) throw;
    return {};
  }
  if (held_.size() > kMostClaims) held_.pop_back();
  if (!thread_.joinable()) thread_ = start_thread("shardkeep-claim", [this] { keep_beating(); });
  return {true, held_.front()->predecessor()};
}

bool Claims::holds(const Path& directory) {
  const std::lock_guard lock(mutex_);
  return std::ranges::count(held_, directory, &Claim::directory) > 0;
}

void Claims::keep_beating() {
  const std::chrono::duration<double> interval(Claim::kBeatSeconds);
  std::unique_lock lock(mutex_);
  while (!ended_.wait_for(lock, interval, [&] { return is_over_; })) {
    const Json status = abridge(coordinator_->status());
    for (const auto& claim : held_) claim->beat(status);
  }
}

}  // namespace shardkeep
