// Who waits for whom, as the ranks' counts of collectives show it. A rank waits for another if it
// has reached something that the other has not: a collective, a send or a receive.
#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <vector>

#include "base/fields.h"

namespace shardkeep {

// A group's ranks, as far as three numbers can tell them.
struct Members {
  std::int32_t size = 0;
  std::int32_t first = 0;
  std::int32_t stride = 0;  // 0 unless they are evenly spaced

  static Members of(const std::vector<int>& sorted);
  SHARDKEEP_FIELDS(size, first, stride)
};

// How many collectives of one group a rank has reached. The transfers from one rank to another are
// counted likewise, as a group of two, and a rank's receives from any source as a group of one.
struct Counter {
  std::uint64_t group = 0;
  std::int64_t count = 0;
  Members members;
  // `count` as of the last that the trainer's own thread reached. Others say nothing of its place.
  std::int64_t by_trainer = 0;
  std::int32_t receiver = -1;  // of transfers
  bool is_waiting = false;     // at the gate of the last one
  SHARDKEEP_FIELDS(group, count, members, by_trainer, receiver, is_waiting)
};

// All of a rank's counters at one instant.
struct RankCounters {
  int rank = 0;
  bool is_away = false;  // it trains no more
  std::vector<Counter> counters;
  SHARDKEEP_FIELDS(rank, is_away, counters)
};

// Plain state, for one thread. A rank that it was not told of has reached nothing.
class Waits {
 public:
  // Borrows the counters.
  explicit Waits(const std::map<int, RankCounters>& ranks);

  // The members that have not reached that collective.
  const std::vector<int>& missing(const Counter& counter);

  // Whether each of those is away, or itself waits for `rank`, perhaps through others. To hold
  // `rank` for them could be a deadlock that the job would not have without the gate.
  bool may_pass(int rank, const Counter& counter);

 private:
  const std::set<int>& awaited_by(int rank);
  // The ranks that `rank` may be waiting for with that counter.
  const std::vector<int>& behind(int rank, const Counter& counter);

  const std::map<int, RankCounters>& ranks_;
  std::map<std::uint64_t, std::map<int, std::int64_t>> counts_;  // by group and rank
  std::map<std::pair<std::uint64_t, std::int64_t>, std::vector<int>> missing_;
  std::map<int, std::set<int>> awaited_;
  // For each rank that has received from any source, where pairs cannot be told apart: how many
  // more receives it has begun than others have sends to it.
  std::map<int, std::int64_t> open_receives_;
  std::vector<int> everyone_;
};

}  // namespace shardkeep
