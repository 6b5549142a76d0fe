#include "agent/replica_check.h"

#include <algorithm>
#include <array>

#include "base/checksum.h"

namespace shardkeep {
namespace {

// Weights that start out equal may part only once a warm-up has left 0.
constexpr std::array kComparedSteps{1, 2, 4, 16};
// Enough to point at a layer, and few enough for thousands of ranks to send.
constexpr std::size_t kMostRuns = 32;

}  // namespace

ReplicaCheck::ReplicaCheck(Agent& agent, bool is_wanted)
    : agent_(agent),
      is_on_(is_wanted && agent.trainer().ranks() > 1 && agent.trainer().describes_stepped()) {}

void ReplicaCheck::note_tracked(const Names& optimizers) {
  if (!is_on_ || optimizers.empty()) return;
  agent_.post(Message{TrackedOptimizers{optimizers}});
  for (const std::string& optimizer : optimizers) {
    Counts& counts = counts_[optimizer];
    if (counts.steps - counts.start >= kComparedSteps.back()) counts.start = counts.steps;
  }
}

void ReplicaCheck::restart() {
  ++restarts_;
  for (auto& [optimizer, counts] : counts_) counts = {.has_warned = counts.has_warned};
}

void ReplicaCheck::before_step(const Object& optimizer) {
  if (!is_on_) return;
  Counts& counts = counts_[optimizer.name];
  ++counts.fences;
  if (std::ranges::count(kComparedSteps, counts.steps - counts.start + 1) > 0) {
    Replicas replicas = sample(optimizer.name);
    replicas.number = restarts_ << 40 | counts.fences;
    const ReplicaVerdict verdict = agent_.compare(replicas);
    if (!verdict.difference.empty()) {
      throw Error(SK_ERROR_RANKS,
                  "the weights that '{}' steps are not sharded, yet they or its state are not the "
                  "same on all ranks: {}. A checkpoint would have only one rank's. Wrap the model "
                  "in DDP or FSDP, or make such weights DTensors. DDP leaves out a weight that is "
                  "frozen when it wraps the model, so wrap it again after unfreezing one. If one "
                  "rank's weights will do for all, as with local SGD or DDP's join(), set "
                  "checkpoint.check_replicas = false",
                  optimizer.name, verdict.difference);
    }
    if (!verdict.lacking.empty()) {
      const std::string lack =
          fmt::format("'{}' is not tracked on {}", optimizer.name, list_ranks(verdict.lacking));
      if (optimizer.has(SK_OBJECT_SHARDED)) {
        throw Error(SK_ERROR_RANKS, "{}, and it is sharded; track it on all ranks", lack);
      }
      if (!std::exchange(counts.has_warned, true)) {
        agent_.trainer().log(SK_LOG_WARNING, lack +
                                                 ", so a load would not restore it there. If it "
                                                 "steps there too, track it on all ranks");
      }
    }
  }
  ++counts.steps;
}

Replicas ReplicaCheck::sample(const std::string& optimizer) {
  const Description stepped = agent_.trainer().describe(SK_PART_STEPPED, nullptr, {optimizer});
  std::vector<Tensor> weights = stepped.objects.at(0).only({SK_SPREAD_REPLICATED}).tensors;
  if (weights.empty()) return {optimizer};
  std::ranges::sort(weights, {}, [](const Tensor& one) { return one.info.name; });
  const std::size_t length = (weights.size() + kMostRuns - 1) / kMostRuns;
  State runs;
  for (std::size_t i = 0; i < weights.size(); ++i) {
    if (i % length == 0) runs.push_back({.name = std::string(key_of(weights[i].info.name))});
    runs.back().tensors.push_back(std::move(weights[i]));
  }
  agent_.timeline().add_devices_of(runs);
  agent_.wait_for_devices();
  const Samples samples = sample_replicated(runs);
  return {optimizer, 0, {samples.begin(), samples.end()}};
}

Samples digest_trainable_shapes(const State& state) {
  Samples digests;
  for (const Object& object : state) {
    for (const Tensor& tensor : object.tensors) {
      if (object.kind != SK_KIND_MODEL || tensor.frozen) continue;
      if (tensor.spread != SK_SPREAD_REPLICATED) continue;
      Checksum sum;
      sum.add_field(tensor.info.name);
      sum.add_field(tensor.info.shape);
      digests[object.name] += sum.value();
    }
  }
  return digests;
}

}  // namespace shardkeep
