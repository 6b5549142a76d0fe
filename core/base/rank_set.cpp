#include "base/rank_set.h"

namespace shardkeep {

void RankSet::add(int rank) {
  const auto run = std::ranges::lower_bound(runs_, rank, {}, &Runs::value_type::second);
  if (run == runs_.end() || rank + 1 < run->first) {
    runs_.emplace(run, rank, rank + 1);
    return;
  }
  *run = {std::min(run->first, rank), std::max(run->second, rank + 1)};
  if (const auto next = run + 1; next != runs_.end() && next->first == run->second) {
    run->second = next->second;
    runs_.erase(next);
  }
}

bool RankSet::contains(int rank) const {
  const auto run = std::ranges::upper_bound(runs_, rank, {}, &Runs::value_type::second);
  return run != runs_.end() && run->first <= rank;
}

int RankSet::count_below(int rank) const {
  int count = 0;
  for (const auto& [first, end] : runs_) count += std::clamp(rank, first, end) - first;
  return count;
}

std::vector<int> RankSet::list() const {
  std::vector<int> ranks;
  ranks.reserve(size());
  for (const auto& [first, end] : runs_) {
    for (int rank = first; rank < end; ++rank) ranks.push_back(rank);
  }
  return ranks;
}

RankSet WireForm<RankSet>::from(RankSet::Runs runs) {
  int last_end = -1;
  for (const auto& [first, end] : runs) {
    WireReader::require(std::exchange(last_end, end) < first && first < end && end <= kMaxRanks);
  }
  RankSet ranks;
  ranks.runs_ = std::move(runs);
  return ranks;
}

}  // namespace shardkeep
