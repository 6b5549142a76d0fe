// Some of a job's ranks, as runs of consecutive ones. So "all" takes a few bytes in any job.
#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include "base/wire.h"

namespace shardkeep {

inline constexpr int kMaxRanks = 1 << 20;

class RankSet {
 public:
  RankSet() = default;
  RankSet(std::initializer_list<int> ranks) {
    for (const int rank : ranks) add(rank);
  }
  static RankSet below(int end) {
    RankSet ranks;
    if (end > 0) ranks.runs_.emplace_back(0, end);
    return ranks;
  }

  void add(int rank);
  bool contains(int rank) const;
  bool empty() const { return runs_.empty(); }
  int size() const { return count_below(kMaxRanks); }
  int count_below(int rank) const;
  // In their order.
  std::vector<int> list() const;

 private:
  friend struct WireForm<RankSet>;
  using Runs = std::vector<std::pair<int, int>>;  // each one's first rank, and the one after it

  Runs runs_;
};

template <>
struct WireForm<RankSet> {
  static const RankSet::Runs& to(const RankSet& ranks) { return ranks.runs_; }
  static RankSet from(RankSet::Runs runs);
};

}  // namespace shardkeep
