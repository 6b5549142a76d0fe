// Decides when a job that does not advance is worth a warning.
#pragma once

#include <optional>
#include <vector>

#include "base/text.h"
#include "protocol/heartbeat.h"

namespace shardkeep {

struct Patience {
  double timeout_seconds = 0;     // control.timeout
  double collective_seconds = 0;  // after which the trainer's own collectives fail; 0 if unknown
};

class Watchdog {
 public:
  Watchdog(int ranks, Patience patience) : patience_(patience), ranks_(ranks) {}

  // Call at every tick. While a request or a closing `is_explained` by notices of its own, a job
  // does not count as stalled. Each warning is given once, until the job moves again.
  Names watch(const JobStatus& status, double now, bool is_explained);

  double still_seconds(double now) const { return now - moved_at_; }

 private:
  struct History {
    Heartbeat last;
    double moved_at = 0;
    std::optional<double> lost_at;
    bool is_reported_lost = false;
  };

  void remember(const JobStatus& status, double now);
  bool has_news_of_loss(double now);
  bool is_stalled(const JobStatus& status, double now) const;
  std::optional<std::string> warn_of_collective_timeout(const JobStatus& status, double now) const;

  const Patience patience_;
  std::vector<History> ranks_;
  double moved_at_ = 0;
  double ran_at_ = 0;  // when some rank was last seen at a new place
  double explained_at_ = 0;
  bool has_reported_ = false;
  bool has_warned_ = false;
};

}  // namespace shardkeep
