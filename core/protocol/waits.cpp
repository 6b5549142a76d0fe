#include "protocol/waits.h"

#include <algorithm>

namespace shardkeep {

Members Members::of(const std::vector<int>& sorted) {
  const int stride = sorted.size() > 1 ? sorted[1] - sorted[0] : 1;
  const auto uneven = std::adjacent_find(sorted.begin(), sorted.end(),
                                         [&](int one, int next) { return next - one != stride; });
  return {static_cast<std::int32_t>(sorted.size()), sorted.front(),
          uneven == sorted.end() ? stride : 0};
}

Waits::Waits(const std::map<int, RankCounters>& ranks) : ranks_(ranks) {
  for (const auto& [rank, own] : ranks) {
    everyone_.push_back(rank);
    for (const Counter& counter : own.counters) {
      counts_[counter.group][rank] = counter.count;
      if (counter.receiver == rank && counter.members.size == 1) open_receives_[rank] = 0;
    }
  }
  for (const auto& [rank, own] : ranks) {
    for (const Counter& counter : own.counters) {
      const auto open = open_receives_.find(counter.receiver);
      if (open == open_receives_.end()) continue;
      open->second += counter.receiver == rank ? counter.count : -counter.count;
    }
  }
}

const std::vector<int>& Waits::missing(const Counter& counter) {
  const auto [entry, is_new] = missing_.try_emplace({counter.group, counter.count});
  if (!is_new) return entry->second;
  std::map<int, std::int64_t>& counts = counts_[counter.group];
  const Members& members = counter.members;
  for (int place = 0; members.stride != 0 && place < members.size; ++place) {
    counts.try_emplace(members.first + place * members.stride, 0);
  }
  for (const auto& [rank, count] : counts) {
    if (count < counter.count) entry->second.push_back(rank);
  }
  return entry->second;
}

bool Waits::may_pass(int rank, const Counter& counter) {
  const std::vector<int>& late = missing(counter);
  if (std::ssize(counts_[counter.group]) < counter.members.size) return false;
  return std::all_of(late.begin(), late.end(), [&](int other) {
    const auto known = ranks_.find(other);
    return known != ranks_.end() && (known->second.is_away || awaited_by(other).contains(rank));
  });
}

const std::vector<int>& Waits::behind(int rank, const Counter& counter) {
  static const std::vector<int> kNobody;
  const auto open = open_receives_.find(counter.receiver);
  if (open != open_receives_.end() && rank == counter.receiver) {
    return open->second > 0 && counter.by_trainer == counter.count ? everyone_ : kNobody;
  }
  if (open != open_receives_.end() && open->second >= 0) return kNobody;
  return missing({counter.group, counter.by_trainer, counter.members});
}

const std::set<int>& Waits::awaited_by(int rank) {
  const auto [entry, is_new] = awaited_.try_emplace(rank);
  std::set<int>& awaited = entry->second;
  if (!is_new) return awaited;
  std::set<const std::vector<int>*> followed;
  for (std::vector<int> left{rank}; !left.empty();) {
    const auto known = ranks_.find(left.back());
    left.pop_back();
    if (known == ranks_.end()) continue;
    for (const Counter& counter : known->second.counters) {
      const std::vector<int>& others = behind(known->first, counter);
      if (!followed.insert(&others).second) continue;
      for (const int other : others) {
        if (awaited.insert(other).second) left.push_back(other);
      }
    }
  }
  return awaited;
}

}  // namespace shardkeep
