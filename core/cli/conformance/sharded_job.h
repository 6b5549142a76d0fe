// A model that the plugin shards over some ranks, through core's own Sharding.
#pragma once

#include <deque>
#include <memory>
#include <string>
#include <vector>

#include "cli/conformance/candidate.h"
#include "cli/conformance/strict_lender.h"
#include "training/sharding.h"

namespace shardkeep::conformance {

// Of dtype F32.
struct ToyParameter {
  std::string name;
  Shape shape;
  std::size_t module = 0;
  bool trainable = true;
};

// Every module is a unit. The first is the root.
struct ToyModel {
  std::vector<std::size_t> parents;
  std::vector<ToyParameter> parameters;
  const char* compute_dtype = "F32";
};

// The whole values of each parameter.
using Parameters = std::vector<Numbers>;

// By rank. Two neighbours share each, and the last may be alone.
std::vector<std::uint32_t> hosts_of_two(int ranks);

class ShardedJob;

struct ShardedRank {
  int rank = 0;
  int ranks = 1;
  Strategy& strategy;
  Sharding& sharding;
  StrictMemory& memory;
  ShardedJob& job;
};

class ShardedJob {
 public:
  ShardedJob(const Candidate& candidate, const ToyModel& model,
             const std::vector<std::uint32_t>& hosts);
  ShardedJob(const Candidate& candidate, const ToyModel& model, int ranks)
      : ShardedJob(candidate, model, hosts_of_two(ranks)) {}

  // Nothing else may be called if there is one.
  const Refusal& refusal() const { return refusal_; }
  const Strategies& strategies() const { return strategies_; }

  // Runs `script` on every rank, and then ends the training. Call it once.
  void run(const std::function<void(const ShardedRank&)>& script);

  // Which of the replicas that train apart a rank belongs to. If none do, 0.
  std::uint32_t replica_of(int rank) const { return replicas_.at(rank); }

  // For a script. Between two meetings it may read what the other ranks have.
  void meet();
  ShardedRank rank_at(int rank);

  // By rank: the weights that its replica should have.
  std::vector<Parameters> references;

 private:
  Refusal shard(const ToyModel& model, const std::vector<std::uint32_t>& hosts);

  Turns turns_;
  Meetings meetings_;
  std::deque<StrictLender> lenders_;
  Strategies strategies_;
  std::vector<std::unique_ptr<Sharding>> shardings_;
  std::vector<std::uint32_t> replicas_;
  int arrivals_ = 0;  // at all meetings
  Refusal refusal_;
};

}  // namespace shardkeep::conformance
