#include "protocol/heartbeat.h"

#include <algorithm>
#include <map>

#include "base/rank_set.h"
#include "base/text.h"

namespace shardkeep {
namespace {

// "0-3,6".
std::string show_ranges(const std::vector<int>& ranks) {
  Names ranges;
  for (std::size_t first = 0, last = 0; first < ranks.size(); first = ++last) {
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    ranges.push_back(first == last ? std::to_string(ranks[first])
                                   : fmt::format("{}-{}", ranks[first], ranks[last]));
  }
  return fmt::format("{}", fmt::join(ranges, ","));
}

Names cells_of(const RankStatus& rank) {
  const Heartbeat& heartbeat = rank.heartbeat;
  return {std::to_string(heartbeat.step), std::to_string(heartbeat.collectives()),
          rank.lost ? "lost while " + heartbeat.activity : heartbeat.activity,
          heartbeat.place.empty() ? "-" : heartbeat.place};
}

// In the order of their lowest ranks.
std::vector<std::vector<int>> group_alike(const JobStatus& status) {
  std::vector<std::vector<int>> groups;
  std::map<Names, std::size_t> group_of;
  for (int rank = 0; rank < std::ssize(status.ranks); ++rank) {
    const auto [entry, added] = group_of.try_emplace(cells_of(status.ranks[rank]), groups.size());
    if (added) groups.emplace_back();
    groups[entry->second].push_back(rank);
  }
  return groups;
}

Diagnosis single_out(const std::vector<int>& odd, std::string_view of_one,
                     std::string_view of_several) {
  return {odd, odd.size() == 1
                   ? fmt::format("{} is the odd one: it {}", list_ranks(odd), of_one)
                   : fmt::format("{} are the odd ones: they {}", list_ranks(odd), of_several)};
}

Diagnosis diagnose_standoff(const CollectiveWait& standoff) {
  const auto& [waiting, awaited] = standoff;
  if (waiting.size() < awaited.size()) {
    return single_out(waiting, "is in a collective that the others have not entered",
                      "are in a collective that the others have not entered");
  }
  if (awaited.size() < waiting.size()) {
    return single_out(awaited, "has not entered the collective that the others wait in",
                      "have not entered the collective that the others wait in");
  }
  const bool is_one = waiting.size() == 1;
  return {{},
          fmt::format("{} {} in a collective that {} {} not entered", list_ranks(waiting),
                      is_one ? "is" : "are", list_ranks(awaited), is_one ? "has" : "have")};
}

Json entry_of(const RankStatus& rank) {
  Json entry = rank.heartbeat;
  if (rank.lost) entry["lost"] = *rank.lost;
  return entry;
}

}  // namespace

std::string describe_wait(const GateWait& wait, const std::vector<int>& missing) {
  // An adapter's own group is none that the script knows.
  const std::string group =
      wait.group.starts_with('@') ? "" : fmt::format(" on group '{}'", wait.group);
  return fmt::format("{}{}, which {} {} not reached", wait.collective, group,
                     missing.empty() ? "other ranks" : list_ranks(missing),
                     missing.size() == 1 ? "has" : "have");
}

std::int64_t Heartbeat::collectives() const {
  std::uint64_t total = 0;
  for (const auto& [group, count] : counts) total += count;
  return static_cast<std::int64_t>(total);
}

void to_json(Json& json, const Heartbeat& heartbeat) {
  json = {{"step", heartbeat.step},
          {"phase", heartbeat.activity},
          {"busy", heartbeat.busy},
          {"collectives", heartbeat.counts},
          {"place", heartbeat.place}};
  if (!heartbeat.gate) return;
  const auto& [collective, group, count] = *heartbeat.gate;
  json["gate"] = {{"collective", collective}, {"group", group}, {"count", count}};
}

void from_json(const Json& json, Heartbeat& heartbeat) {
  heartbeat = {json.at("step"), json.at("phase"), json.at("busy"), json.at("collectives"),
               json.at("place")};
  if (!json.contains("gate")) return;
  const Json& gate = json.at("gate");
  heartbeat.gate = {gate.at("collective"), gate.at("group"), gate.at("count")};
}

void to_json(Json& json, const JobStatus& status) {
  Json ranks = Json::array();
  for (const RankStatus& rank : status.ranks) ranks.push_back(entry_of(rank));
  json["still_seconds"] = status.still_seconds;
  json["ranks"] = std::move(ranks);
}

Json abridge(const JobStatus& status) {
  Json ranks = Json::array();
  for (auto first = status.ranks.begin(), end = first; first != status.ranks.end(); first = end) {
    end = std::find_if(first, status.ranks.end(), [&](const auto& one) { return one != *first; });
    ranks.emplace_back(entry_of(*first))["ranks"] = end - first;
  }
  return {{"still_seconds", status.still_seconds}, {"ranks", std::move(ranks)}};
}

void from_json(const Json& json, JobStatus& status) {
  status.still_seconds = json.at("still_seconds");
  for (const Json& entry : json.at("ranks")) {
    RankStatus rank{entry};
    if (entry.contains("lost")) rank.lost = entry.at("lost").get<std::string>();
    const std::int64_t room = kMaxRanks - std::ssize(status.ranks);
    const std::int64_t count = to_count(entry.value("ranks", Json(1)), "a count of ranks", room);
    status.ranks.insert(status.ranks.end(), count, rank);
  }
}

std::string describe_departure(int rank, const std::string& failure) {
  if (!failure.empty())
    return fmt::format("rank {} left on an error ({}); see its log", rank, failure);
  return fmt::format(
      "rank {} has closed its keeper, so it can take no further part. Make this call before any "
      "rank closes",
      rank);
}

std::string describe_ranks(const JobStatus& status, const std::vector<int>& ranks) {
  Names described;
  for (const int rank : ranks) {
    const Heartbeat& heartbeat = status.ranks[rank].heartbeat;
    described.push_back(fmt::format("rank {} (at step {}, {}{}{})", rank, heartbeat.step,
                                    heartbeat.activity, heartbeat.place.empty() ? "" : " at ",
                                    heartbeat.place));
  }
  return list_names(described, 4);
}

CollectiveWait find_standoff(const JobStatus& status) {
  Counts floor;
  for (const RankStatus& rank : status.ranks) {
    if (!rank.lost) lower_floor(floor, rank.heartbeat.counts);
  }
  CollectiveWait standoff;
  for (int rank = 0; rank < std::ssize(status.ranks); ++rank) {
    if (status.ranks[rank].lost) continue;
    const bool waits = goes_beyond(status.ranks[rank].heartbeat.counts, floor);
    (waits ? standoff.waiting : standoff.awaited).push_back(rank);
  }
  return standoff;
}

Diagnosis diagnose(const JobStatus& status) {
  std::vector<int> lost;
  Names reasons;
  for (int rank = 0; rank < std::ssize(status.ranks); ++rank) {
    if (const std::optional<std::string>& why = status.ranks[rank].lost) {
      lost.push_back(rank);
      reasons.push_back(*why);
    }
  }
  if (!lost.empty()) return {lost, list_names(reasons, 4)};

  const CollectiveWait standoff = find_standoff(status);
  if (!standoff.waiting.empty() && !standoff.awaited.empty()) return diagnose_standoff(standoff);

  // A collective of one rank's own is often paired with the others' next, so the counts are equal.
  const std::vector<std::vector<int>> groups = group_alike(status);
  if (groups.size() <= 1) return {{}, "all ranks are at the same line"};
  const std::vector<int>& most =
      *std::max_element(groups.begin(), groups.end(),
                        [](const auto& a, const auto& b) { return a.size() < b.size(); });
  if (2 * most.size() <= status.ranks.size()) return {{}, "the ranks are at different lines"};
  std::vector<int> odd;
  for (int rank = 0; rank < std::ssize(status.ranks); ++rank) {
    if (!std::binary_search(most.begin(), most.end(), rank)) odd.push_back(rank);
  }
  return single_out(odd, "is not where the others are", "are not where the others are");
}

std::vector<SharedWait> find_gate_waits(const JobStatus& status) {
  std::map<GateWait, std::vector<int>> waiting;
  for (int rank = 0; rank < std::ssize(status.ranks); ++rank) {
    const auto& [heartbeat, lost] = status.ranks[rank];
    if (heartbeat.gate && !lost) waiting[*heartbeat.gate].push_back(rank);
  }
  std::vector<SharedWait> waits;
  for (const auto& [gate, ranks] : waiting) {
    SharedWait& wait = waits.emplace_back(SharedWait{gate, ranks});
    for (int rank = 0; rank < std::ssize(status.ranks); ++rank) {
      const Counts& counts = status.ranks[rank].heartbeat.counts;
      const auto own = counts.find(gate.group);
      if (own != counts.end() && own->second < gate.count) wait.missing.push_back(rank);
    }
    // A rank's counts may be older than its news of the gate.
    std::erase_if(wait.missing, [&, &same = gate](int rank) {
      return status.ranks[rank].heartbeat.gate == same;
    });
    if (wait.missing.empty()) waits.pop_back();
  }
  return waits;
}

std::string tabulate(const JobStatus& status) {
  std::vector<Names> rows{{"RANK", "STEP", "COLLECTIVES", "PHASE", "LINE"}};
  for (const std::vector<int>& group : group_alike(status)) {
    Names& row = rows.emplace_back(cells_of(status.ranks[group.front()]));
    row.insert(row.begin(), show_ranges(group));
  }
  std::string text = format_table(rows);
  for (const auto& [gate, waiting, missing] : find_gate_waits(status)) {
    text += fmt::format("\n{} {} at {}", list_ranks(waiting),
                        waiting.size() == 1 ? "waits" : "wait", describe_wait(gate, missing));
  }
  return text;
}

}  // namespace shardkeep
