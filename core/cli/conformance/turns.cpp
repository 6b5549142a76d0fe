#include "cli/conformance/turns.h"

#include <algorithm>
#include <thread>

#include "cli/conformance/isolation.h"

namespace shardkeep::conformance {

void Turns::run(const std::function<void(int rank)>& body) {
  for (Waiter& waiter : waiters_) waiter.is_ready = [] { return true; };
  running_ = 0;
  const std::string outer = Activity::trail();
  std::vector<std::thread> threads;
  threads.reserve(waiters_.size());
  for (int rank = 0; rank < ranks(); ++rank) {
    threads.emplace_back([&, rank] {
      await_turn(rank);
      try {
        const Activity activity(fmt::format("{}, rank {}", outer, rank));
        body(rank);
      } catch (...) {
        fail_check(current_error().what());
      }
      pass_turn(nullptr, "has finished");
    });
  }
  for (std::thread& thread : threads) thread.join();
  Activity::resume();
}

void Turns::wait_until(const std::function<bool()>& is_ready, const std::string& state) {
  const int rank = running_;
  pass_turn(is_ready, state);
  await_turn(rank);
  Activity::resume();
}

void Turns::await_turn(int rank) {
  std::unique_lock lock(mutex_);
  waiters_[rank].has_turn.wait(lock, [&] { return running_ == rank; });
}

void Turns::pass_turn(const std::function<bool()>& is_ready, const std::string& state) {
  std::unique_lock lock(mutex_);
  waiters_[running_].is_ready = is_ready;
  waiters_[running_].state = state;
  for (int distance = 1; distance <= ranks(); ++distance) {
    const int next = (running_ + distance) % ranks();
    if (!waiters_[next].is_ready || !waiters_[next].is_ready()) continue;
    running_ = next;
    lock.unlock();
    return waiters_[next].has_turn.notify_one();
  }
  const auto waits = [](const Waiter& waiter) { return waiter.is_ready != nullptr; };
  if (std::none_of(waiters_.begin(), waiters_.end(), waits)) return;
  std::string reason = "deadlock";
  for (int rank = 0; rank < ranks(); ++rank) {
    reason += fmt::format("{} rank {} {}", rank == 0 ? ":" : ";", rank, waiters_[rank].state);
  }
  fail_check(reason);
}

}  // namespace shardkeep::conformance
