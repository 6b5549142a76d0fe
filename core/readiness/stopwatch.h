#pragma once

#include <chrono>
#include <cstdint>
#include <optional>

namespace shardkeep {

struct SaveReport {
  std::uint64_t bytes = 0;
  double blocked_seconds = 0;
  double total_seconds = 0;
};

// The times of one rank's call of a save. Once it has stopped, nothing changes them.
class Stopwatch {
 public:
  using Clock = std::chrono::steady_clock;

  // The trainer is held from the start.
  void start(Clock::time_point called_at) { held_since_ = started_at_ = called_at; }
  void hold() {
    if (!held_since_) held_since_ = Clock::now();
  }
  void let_go() {
    if (held_since_) held_ += Clock::now() - *held_since_;
    held_since_.reset();
  }

  void stop(std::uint64_t bytes) {
    using Seconds = std::chrono::duration<double>;
    let_go();
    report_ = {bytes, Seconds(held_).count(),
               started_at_ ? Seconds(Clock::now() - *started_at_).count() : 0};
  }
  const std::optional<SaveReport>& report() const { return report_; }

 private:
  std::optional<Clock::time_point> started_at_;
  std::optional<Clock::time_point> held_since_;
  Clock::duration held_{};
  std::optional<SaveReport> report_;
};

}  // namespace shardkeep
