// Deadlines for waits on a device. Polling with a deadline is not enough: any call of the driver
// can block on a lock that the trainer's thread holds, and then only another thread can tell.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <mutex>
#include <optional>
#include <string_view>
#include <vector>

#include "base/error.h"

namespace shardkeep {

class DeviceWait;

// Knows for what its threads wait, and since when. Thread-safe. Outlives its scopes.
class DeviceWatch {
 public:
  static constexpr double kDefaultPatienceSeconds = 120;

  // Puts this thread's waits under a watch, until an inner scope or its end.
  class Scope {
   public:
    // `check` may be null. It is called now and then in a wait, and throws to end it.
    Scope(DeviceWatch& watch, std::function<void()> check);
    ~Scope();
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

   private:
    friend class DeviceWatch;
    friend class DeviceWait;

    DeviceWatch& watch_;
    const std::function<void()> check_;
    const Scope* const outer_;
  };

  explicit DeviceWatch(double patience_seconds) : patience_seconds_(patience_seconds) {}

  // This thread's. Outside any scope it has one of its own, with the default patience.
  static DeviceWatch& current();

  double patience_seconds() const { return patience_seconds_; }

  // The error of a wait that has lasted too long. Call it several times a second: a longer gap is
  // taken for time in which the process was stopped, and does not count.
  std::optional<Error> overdue();

 private:
  friend class DeviceWait;

  const double patience_seconds_;
  std::mutex mutex_;
  std::vector<DeviceWait*> waits_;  // inner ones last
};

// A stretch in which this thread waits for a device, or makes calls that may.
class DeviceWait {
 public:
  // `what` is borrowed, and completes "waited 5 s for". `device` is a number as in sk_tensor, or 0
  // if it is not known.
  explicit DeviceWait(std::string_view what, std::uint32_t device = 0);
  ~DeviceWait();
  DeviceWait(const DeviceWait&) = delete;
  DeviceWait& operator=(const DeviceWait&) = delete;

  // For a thread that polls: throws if it is overdue, or if the scope's check does.
  void check();

 private:
  friend class DeviceWatch;
  using Clock = std::chrono::steady_clock;

  // Under the watch's mutex.
  std::optional<Error> overdue();

  DeviceWatch& watch_;
  const std::string_view what_;
  const std::uint32_t device_;
  Clock::time_point last_look_ = Clock::now();
  double seconds_ = 0;
};

}  // namespace shardkeep
