// How many collectives a rank has entered, by group.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <string>

namespace shardkeep {

using Counts = std::map<std::string, std::int64_t>;

inline Counts counts_since(const Counts& baseline, Counts counts) {
  for (auto& [group, count] : counts) {
    const auto before = baseline.find(group);
    if (before != baseline.end()) count -= before->second;
  }
  return counts;
}

// Whether, in a group that both have, `counts` has a collective that `floor` has not.
inline bool goes_beyond(const Counts& counts, const Counts& floor) {
  return std::any_of(counts.begin(), counts.end(), [&](const auto& entry) {
    const auto other = floor.find(entry.first);
    return other != floor.end() && entry.second > other->second;
  });
}

// Makes `floor` the least of both in every group. Returns whether it changed.
inline bool lower_floor(Counts& floor, const Counts& counts) {
  bool has_changed = false;
  for (const auto& [group, count] : counts) {
    const auto [least, is_new] = floor.try_emplace(group, count);
    has_changed = has_changed || is_new || count < least->second;
    least->second = std::min(least->second, count);
  }
  return has_changed;
}

}  // namespace shardkeep
