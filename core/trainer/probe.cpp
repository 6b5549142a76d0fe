#include "trainer/probe.h"

#include "base/error.h"
#include "base/thread.h"

namespace shardkeep {

TrainerProbe::TrainerProbe(const Trainer& trainer, const Collectives& collectives,
                           Counts first_counts, std::function<void()> on_stuck)
    : trainer_(trainer),
      collectives_(collectives),
      first_counts_(std::move(first_counts)),
      on_stuck_(std::move(on_stuck)),
      seen_{.counts = counts_since(first_counts_, first_counts_)},
      thread_(start_thread("shardkeep-watch", [this] { run(); })) {}

TrainerProbe::~TrainerProbe() {
  {
    const Lock lock(mutex_);
    is_over_ = true;
  }
  changed_.notify_all();
  thread_.join();
}

void TrainerProbe::complete(Heartbeat& heartbeat, double elapsed_seconds) {
  const Lock lock(mutex_);
  if (std::exchange(seen_.step, heartbeat.step) != heartbeat.step) {
    has_stepped_ = true;
    seen_.place.clear();
  }
  heartbeat.counts = seen_.counts;
  heartbeat.place = seen_.place;
  if (!unanswered_seconds_ || (*unanswered_seconds_ += elapsed_seconds) < kMuteSeconds) return;
  heartbeat.place = "a call that blocks its other threads";
  for (const Warning& warning : std::exchange(warnings_, {})) {
    log_to_standard_error(SK_LOG_WARNING, warning.text);
    if (warning.then) warning.then();
  }
}

void TrainerProbe::warn(std::string text, std::function<void()> then) {
  const Lock lock(mutex_);
  warnings_.push_back({std::move(text), std::move(then)});
  changed_.notify_all();
}

void TrainerProbe::watch_closers(Counts floor) {
  const Lock lock(mutex_);
  closers_floor_ = std::move(floor);
}

void TrainerProbe::look_away() {
  const Lock lock(mutex_);
  is_looking_ = false;
  seen_.place.clear();
}

void TrainerProbe::run() {
  Lock lock(mutex_);
  while (!is_over_ || !warnings_.empty()) {
    if (changed_.wait_for(lock, std::chrono::duration<double>(kLookSeconds),
                          [&] { return is_over_ || !warnings_.empty(); })) {
      if (warnings_.empty()) continue;
      const Warning warning = std::move(warnings_.front());
      warnings_.pop_front();
      lock.unlock();
      trainer_.log(SK_LOG_WARNING, warning.text);
      if (warning.then) warning.then();
      lock.lock();
    } else if (is_looking_) {
      look(lock);
    }
  }
}

void TrainerProbe::look(Lock& lock) {
  const Counts before = seen_.counts;
  const bool has_stepped = std::exchange(has_stepped_, false);
  unanswered_seconds_ = 0;
  lock.unlock();
  Counts counts = before;
  std::string place;
  try {
    for (const auto& [group, count] : counts_since(first_counts_, collectives_.count())) {
      counts[group] = count;
    }
    if (!has_stepped && counts == before) place = trainer_.locate();
  } catch (...) {
    place = fmt::format("an unknown place ({})", current_error().what());
  }
  lock.lock();
  unanswered_seconds_.reset();
  if (!is_looking_) return;
  seen_.counts = std::move(counts);
  seen_.place = std::move(place);

  // A rank that leaves its loop early would wait for one that waits for it in a collective.
  if (!on_stuck_ || !goes_beyond(seen_.counts, closers_floor_)) return;
  lock.unlock();
  std::exchange(on_stuck_, nullptr)();
  lock.lock();
}

}  // namespace shardkeep
