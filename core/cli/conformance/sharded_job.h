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

struct ShardedRank {
  int rank = 0;
  int ranks = 1;
  Strategy& strategy;
  Sharding& sharding;
  StrictMemory& memory;
};

class ShardedJob {
 public:
  ShardedJob(const Candidate& candidate, const ToyModel& model, int ranks);

  // Nothing else may be called if there is one.
  const Refusal& refusal() const { return refusal_; }
  const Strategies& strategies() const { return strategies_; }

  // Runs `script` on every rank, and then ends the training. Call it once.
  void run(const std::function<void(const ShardedRank&)>& script);

 private:
  Refusal shard(const ToyModel& model);

  Turns turns_;
  Meetings meetings_;
  std::deque<StrictLender> lenders_;
  Strategies strategies_;
  std::vector<std::unique_ptr<Sharding>> shardings_;
  Refusal refusal_;
};

}  // namespace shardkeep::conformance
