#include "coordinator/replica_judge.h"

#include <fmt/format.h>

#include <algorithm>

namespace shardkeep {
namespace {

constexpr double kReplicaPatienceSeconds = 1;

std::string describe_difference(int first_rank, const Replicas& first, int rank,
                                const Replicas& other) {
  const auto [ours, theirs] =
      std::mismatch(first.runs.begin(), first.runs.end(), other.runs.begin(), other.runs.end());
  const std::string here = ours == first.runs.end() ? "nothing" : ours->first;
  const std::string there = theirs == other.runs.end() ? "nothing" : theirs->first;
  if (here != there) {
    return fmt::format("rank {} has {} where rank {} has {}", first_rank, here, rank, there);
  }
  return fmt::format("rank {} and rank {} differ at {} or just after it",
                     std::min(first_rank, rank), std::max(first_rank, rank), here);
}

}  // namespace

void ReplicaJudge::receive(int rank, const Message& message) {
  if (message.is<TrackedModels>()) return note_models(rank, message.as<TrackedModels>());
  if (message.is<TrackedOptimizers>()) {
    for (const std::string& name : message.as<TrackedOptimizers>().names) trackers_[name].add(rank);
    return;
  }
  const Replicas& replicas = message.as<Replicas>();
  const std::pair key(replicas.optimizer, replicas.number);
  Comparison& comparison = comparisons_.try_emplace(key, Comparison{rank, replicas}).first->second;
  if (comparison.difference.empty() && replicas.runs != comparison.first.runs) {
    comparison.difference =
        describe_difference(comparison.first_rank, comparison.first, rank, replicas);
  }
  for (const auto& [part, digest] : replicas.parts) {
    const auto [holder, first] = comparison.parts.try_emplace(part, rank, digest).first->second;
    if (first == digest || !comparison.conflict.empty()) continue;
    comparison.conflict = fmt::format("rank {} and rank {} both hold {}, with different values",
                                      std::min(holder, rank), std::max(holder, rank), part);
  }
  ++comparison.reports;
  comparison.waiting.add(rank);
  answer_if_settled(comparison);
  if (comparison.reports == ranks_) comparisons_.erase(key);
}

void ReplicaJudge::note_models(int rank, const TrackedModels& models) {
  bool is_news = ++ranks_by_tracks_[++tracks_by_rank_[rank]] == ranks_;
  if (is_news) ++splits_.tracks;
  for (const auto& [name, hash] : models.hashes) {
    const int time = ++times_by_rank_[{name, rank}];
    const std::uint64_t first = hashes_by_time_.try_emplace({name, time}, hash).first->second;
    if (hash == 0 || hash != first) is_news = splits_.names.insert(name).second || is_news;
  }
  if (is_news) send_(RankSet::below(ranks_), {splits_});
}

void ReplicaJudge::tick(double elapsed_seconds) {
  for (auto& [key, comparison] : comparisons_) {
    comparison.waited_seconds += elapsed_seconds;
    answer_if_settled(comparison);
  }
}

void ReplicaJudge::answer_if_settled(Comparison& comparison) {
  const bool is_overdue = comparison.waited_seconds >= kReplicaPatienceSeconds;
  const bool differs = !comparison.difference.empty() || !comparison.conflict.empty();
  const bool is_settled = is_overdue || comparison.reports == ranks_ || differs;
  if (comparison.waiting.empty() || !is_settled) return;
  ReplicaVerdict verdict{comparison.first.optimizer,
                         comparison.first.number,
                         comparison.difference,
                         {},
                         comparison.conflict};
  const RankSet& trackers = trackers_[verdict.optimizer];
  for (int rank = 0; is_overdue && rank < ranks_; ++rank) {
    if (!trackers.contains(rank)) verdict.lacking.push_back(rank);
  }
  send_(std::exchange(comparison.waiting, {}), {verdict});
}

}  // namespace shardkeep
