// A thread that asks the trainer where it is, and logs for the socket's thread. A callback may wait
// for long, as for Python's lock, and the heartbeats must not.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <thread>

#include "protocol/heartbeat.h"
#include "trainer/collectives.h"

namespace shardkeep {

// Thread-safe, and no call but the destructor waits for the trainer.
class TrainerProbe {
 public:
  // `on_stuck` is called if this rank is in a collective that a closing rank never entered.
  TrainerProbe(const Trainer& trainer, const Collectives& collectives, Counts first_counts,
               std::function<void()> on_stuck);
  ~TrainerProbe();
  TrainerProbe(const TrainerProbe&) = delete;
  TrainerProbe& operator=(const TrainerProbe&) = delete;

  // Call at every heartbeat: adds the counts and the place to a heartbeat that has its step.
  void complete(Heartbeat& heartbeat, double elapsed_seconds);

  // Logs soon, to standard error if the trainer does not answer, and then runs `then`.
  void warn(std::string text, std::function<void()> then = nullptr);

  void watch_closers(Counts floor);
  // For a rank that closes, and whose groups and stack may be gone.
  void look_away();

 private:
  struct Warning {
    std::string text;
    std::function<void()> then;
  };
  using Lock = std::unique_lock<std::mutex>;

  void run();
  void look(Lock& lock);

  const Trainer& trainer_;
  const Collectives& collectives_;
  const Counts first_counts_;
  std::function<void()> on_stuck_;

  std::mutex mutex_;
  std::condition_variable changed_;
  bool is_looking_ = true;
  bool is_over_ = false;
  std::optional<double> unanswered_seconds_;  // of the callback that is under way
  std::deque<Warning> warnings_;
  Counts closers_floor_;
  Heartbeat seen_;
  bool has_stepped_ = false;  // since the last look
  std::thread thread_;
};

}  // namespace shardkeep
