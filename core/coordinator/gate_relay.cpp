#include "coordinator/gate_relay.h"

#include <algorithm>

#include "base/error.h"

namespace shardkeep {

GateRelay::GateRelay(std::vector<int> hosts, Send send)
    : hosts_(std::move(hosts)), send_(std::move(send)) {
  for (const int host : hosts_) speakers_[host] = host;
}

void GateRelay::receive(int rank, const Message& message) {
  const int host = hosts_.at(rank);
  // The host's lowest rank may be frozen, and this one is not.
  speakers_[host] = rank;
  if (message.is<HostReached>()) {
    note_reached(host, message.as<HostReached>());
  } else if (message.is<CountersQuery>()) {
    begin_survey();
  } else if (message.is<HostCounters>()) {
    note_counters(host, message.as<HostCounters>());
  } else {
    MissingRanks asked = message.as<MissingRanks>();
    check(asked.counter);
    asked.ranks = Waits(surveyed_).missing(asked.counter);
    send_(rank, Message{asked});
  }
}

void GateRelay::tick() {
  if (!unanswered_.empty()) end_survey();
}

void GateRelay::note_reached(int host, const HostReached& reached) {
  Group& group = groups_[reached.group];
  HostReached& known = group.hosts[host];
  if (reached.count <= known.count) return;
  if (known.count <= group.opened && reached.count > group.opened) {
    group.members_beyond += reached.members_here;
  }
  known = reached;
  if (group.members_beyond < reached.members) return;

  group.opened = reached.count;
  for (const auto& [other, last] : group.hosts) group.opened = std::min(group.opened, last.count);
  const Message permits = Message{Permits{{{-1, reached.group, group.opened}}}};
  group.members_beyond = 0;
  for (const auto& [other, last] : group.hosts) {
    if (last.count > group.opened) group.members_beyond += last.members_here;
    send_(speakers_[other], permits);
  }
}

void GateRelay::begin_survey() {
  if (!unanswered_.empty()) return;
  const Message survey = Message{CountersQuery()};
  for (const auto& [host, speaker] : speakers_) {
    if (send_(speaker, survey)) unanswered_.insert(host);
  }
}

void GateRelay::note_counters(int host, HostCounters counters) {
  for (RankCounters& own : counters.ranks) {
    if (hosts_.at(own.rank) != host) throw Error(SK_ERROR_RANKS, "it spoke for another host");
    for (const Counter& counter : own.counters) check(counter);
    surveyed_[own.rank] = std::move(own);
  }
  if (unanswered_.erase(host) > 0 && unanswered_.empty()) end_survey();
}

void GateRelay::end_survey() {
  unanswered_.clear();
  Waits waits(surveyed_);
  std::map<int, Permits> by_host;
  for (const auto& [rank, own] : surveyed_) {
    for (const Counter& counter : own.counters) {
      if (!counter.is_waiting || !(is_lifted_ || waits.may_pass(rank, counter))) continue;
      by_host[hosts_[rank]].permits.push_back({rank, counter.group, counter.count});
    }
  }
  for (const auto& [host, permits] : by_host) send_(speakers_[host], Message{permits});
}

void GateRelay::check(const Counter& counter) const {
  const auto [size, first, stride] = counter.members;
  const std::int64_t last = first + (std::int64_t{size} - 1) * stride;
  if (size < 1 || first < 0 || stride < 0 || last >= std::ssize(hosts_)) {
    throw Error(SK_ERROR_RANKS, "a group has ranks that the job has not");
  }
  // So that no sum of them overflows.
  constexpr std::int64_t kMostCount = std::int64_t{1} << 40;
  if (counter.count < 0 || counter.count > kMostCount) {
    throw Error(SK_ERROR_RANKS, "a count is out of range");
  }
}

}  // namespace shardkeep
