// The coordinator's part in comparing the ranks' weights.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "protocol/message.h"

namespace shardkeep {

// For one thread. Each rank that sends its Replicas gets one verdict: once all have sent theirs, or
// two differ, or after a second. Ranks that step apart from each other must not hold each other up.
class ReplicaJudge {
 public:
  using Send = std::function<bool(int rank, const Message&)>;

  ReplicaJudge(int ranks, Send send) : ranks_(ranks), send_(std::move(send)) {}

  void receive(int rank, const Message& message);
  void tick(double elapsed_seconds);

 private:
  struct Comparison {
    int first_rank = 0;
    Replicas first;
    std::string difference;
    int reports = 0;
    double waited_seconds = 0;
    std::vector<int> waiting;
  };

  void answer_if_settled(Comparison& comparison);

  const int ranks_;
  const Send send_;
  std::map<std::string, std::set<int>> trackers_;  // by optimizer
  std::map<std::pair<std::string, std::int64_t>, Comparison> comparisons_;
};

}  // namespace shardkeep
