// Where a checkpoint stands among others, in whichever directory it meets them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <string>

namespace shardkeep {

// One commit of one job.
struct Moment {
  std::string job;  // empty for all that version 0.1 wrote, which only their times can order
  // Microseconds since 1970, raised above the clocks of all that the job knew of. So it orders a
  // descendant after its ancestors whatever the hosts' clocks say, and strangers by their time.
  std::int64_t clock = 0;
  // Only without a job. Where it disagrees with the time, their order is in doubt.
  std::int64_t sequence = 0;
};

// For each job, the clock of its last commit that something descends from or has set aside.
class Ancestry {
 public:
  void add(const Moment& moment) {
    std::int64_t& known = clocks_[moment.job];
    known = std::max(known, moment.clock);
    if (moment.sequence > 0) add(Moment{kSequences, moment.sequence});
  }

  void add(const Ancestry& other) {
    for (const auto& [job, clock] : other.clocks_) add(Moment{job, clock});
  }

  bool has(const Moment& moment) const {
    const auto known = clocks_.find(moment.job);
    return known != clocks_.end() && known->second >= moment.clock &&
           (moment.sequence == 0 || has({kSequences, moment.sequence}));
  }

  const std::map<std::string, std::int64_t>& clocks() const { return clocks_; }

 private:
  static constexpr const char* kSequences = "sequence";

  std::map<std::string, std::int64_t> clocks_;
};

}  // namespace shardkeep
