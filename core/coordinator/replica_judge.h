// The coordinator's part in comparing the ranks' weights.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "coordinator/routes.h"

namespace shardkeep {

// For one thread. Each rank that sends its Replicas gets one verdict: once all have sent theirs, or
// two differ, or after a second. Ranks that step apart from each other must not hold each other up.
class ReplicaJudge {
 public:
  ReplicaJudge(int ranks, SendToRanks send) : ranks_(ranks), send_(std::move(send)) {}

  void receive(int rank, const Message& message);
  void tick(double elapsed_seconds);

 private:
  struct Comparison {
    int first_rank = 0;
    Replicas first;
    std::string difference;
    std::map<std::string, std::pair<int, std::uint64_t>> parts;  // with the first rank to give each
    std::string conflict;
    int reports = 0;
    double waited_seconds = 0;
    RankSet waiting;
  };

  void note_models(int rank, const TrackedModels& models);
  void answer_if_settled(Comparison& comparison);

  const int ranks_;
  const SendToRanks send_;
  SplitModels splits_;
  std::map<std::int64_t, int> ranks_by_tracks_;  // that have sent at least so many TrackedModels
  std::map<int, std::int64_t> tracks_by_rank_;
  // A name may be tracked again, for another model, so each rank's nth time is compared.
  std::map<std::pair<std::string, int>, int> times_by_rank_;
  std::map<std::pair<std::string, int>, std::uint64_t> hashes_by_time_;
  std::map<std::string, RankSet> trackers_;  // by optimizer
  std::map<std::pair<std::string, std::int64_t>, Comparison> comparisons_;
};

}  // namespace shardkeep
