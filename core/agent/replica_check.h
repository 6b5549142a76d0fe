// One rank's part in checking that the weights which are saved once are the same on all ranks.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>

#include "agent/agent.h"

namespace shardkeep {

// For the trainer's thread. It compares just before a step, when whatever a script does to its
// weights between steps is over.
class ReplicaCheck {
 public:
  ReplicaCheck(Agent& agent, bool is_wanted);

  // Tells the coordinator of those that may be split, and waits a little for the other ranks' word.
  void compare_names(const State& tracked);
  // One that is tracked again may step other weights, so it is compared again.
  void note_tracked(const Names& optimizers);
  // After a load, the next steps are compared again.
  void restart();
  // A call of the result has the next step compared too. It may outlive this.
  std::function<void()> doubter() const;
  // For a model that a strategy shards. A call of the result samples masters that must be equal on
  // all ranks at that step, and a save compares those. It may outlive this, and may be empty.
  std::function<void(std::int64_t step, const std::vector<Span>& masters)> sampler();
  // For a new mark: each model's last sample, under a name that has the step in it.
  std::vector<Sampling> recent_samples();
  // At a fence. Throws if the weights differ. `optimizer` is as it was tracked.
  void before_step(const Object& optimizer);

 private:
  struct Counts {
    std::int64_t steps = 0;
    std::int64_t start = 0;    // the step from which those that are compared are counted
    std::int64_t fences = 0;   // also those of steps that were refused
    std::uint64_t doubts = 0;  // that it has been compared for
    bool has_warned = false;
  };

  struct Sampled {
    Sampling sampling;
    int marks = 0;  // since then
  };
  using SampledByModel = std::map<int, Sampled>;

  Replicas sample(const std::string& optimizer);

  Agent& agent_;
  const bool is_wanted_;
  const bool is_on_;
  std::int64_t tracks_ = 0;  // of which the coordinator was told
  std::int64_t restarts_ = 0;
  std::map<std::string, Counts> counts_;
  const std::shared_ptr<std::atomic<std::uint64_t>> doubts_ =
      std::make_shared<std::atomic<std::uint64_t>>();
  int models_ = 0;
  const std::shared_ptr<SampledByModel> sampled_ = std::make_shared<SampledByModel>();
};

// Throws if two ranks' samples from `sampler` differ.
void check_equal_masters(const std::vector<Samples>& by_rank);

// For ranks that hold one part of a tensor with different values.
Error conflict_error(const std::string& conflict);

// For each model with trainable weights that are not sharded: a digest of their names and shapes.
Samples digest_trainable_shapes(const State& state);

}  // namespace shardkeep
