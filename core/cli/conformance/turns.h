// Ranks as threads that take turns. One runs until it must wait, so every run is the same, and a
// deadlock is seen when it happens.
#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <string>
#include <vector>

namespace shardkeep::conformance {

class Turns {
 public:
  explicit Turns(int ranks) : waiters_(ranks) {}

  int ranks() const { return static_cast<int>(waiters_.size()); }

  // Returns when all ranks have. An exception fails the check.
  void run(const std::function<void(int rank)>& body);

  // For the running rank. Lets the others run first, even if it is ready. `state` goes after
  // "rank 1" in the report of a deadlock.
  void wait_until(const std::function<bool()>& is_ready, const std::string& state);

 private:
  struct Waiter {
    std::function<bool()> is_ready;  // empty once it has finished
    std::string state;
    std::condition_variable has_turn;
  };

  void await_turn(int rank);
  void pass_turn(const std::function<bool()>& is_ready, const std::string& state);

  std::vector<Waiter> waiters_;
  std::mutex mutex_;
  int running_ = 0;
};

}  // namespace shardkeep::conformance
