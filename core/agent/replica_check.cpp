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
// All ranks have just made the keeper, and track their first model soon after. A later one may be
// on one rank alone.
constexpr std::chrono::seconds kFirstTrackPatience{5};
constexpr std::chrono::seconds kTrackPatience{1};
// A device reuses the memory of old samples, so those of a model that is no longer trained must go.
constexpr int kMarksPerSample = 100;

}  // namespace

ReplicaCheck::ReplicaCheck(Agent& agent, bool is_wanted)
    : agent_(agent),
      is_wanted_(is_wanted),
      is_on_(is_wanted && agent.trainer().ranks() > 1 && agent.trainer().describes_stepped()) {}

void ReplicaCheck::compare_names(const State& tracked) {
  const SplitModels known = agent_.inspect([](const Board& board) { return board.splits; });
  TrackedModels models;
  for (const Object& object : tracked) {
    if (object.kind != SK_KIND_MODEL || known.names.contains(object.name)) continue;
    if (object.has(SK_OBJECT_SPLIT)) {
      models.hashes[object.name] = 0;
    } else if (is_wanted_ && object.names_hash != 0) {
      models.hashes[object.name] = object.names_hash;
    }
  }
  if (models.hashes.empty() || agent_.trainer().ranks() == 1) return;
  agent_.post(Message{models});
  const auto deadline =
      std::chrono::steady_clock::now() + (++tracks_ == 1 ? kFirstTrackPatience : kTrackPatience);
  agent_.wait([&](const Board& board) {
    const auto is_split = [&](const auto& model) {
      return board.splits.names.contains(model.first);
    };
    return board.splits.tracks >= tracks_ || std::ranges::all_of(models.hashes, is_split) ||
           std::chrono::steady_clock::now() > deadline;
  });
}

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
  sampled_->clear();
  for (auto& [optimizer, counts] : counts_) counts = {.has_warned = counts.has_warned};
}

std::function<void()> ReplicaCheck::doubter() const {
  return [doubts = doubts_] { ++*doubts; };
}

std::function<void(std::int64_t, const std::vector<Span>&)> ReplicaCheck::sampler() {
  if (!is_on_) return nullptr;
  return [this, model = models_++, alive = std::weak_ptr(sampled_)](
             std::int64_t step, const std::vector<Span>& masters) {
    const std::shared_ptr sampled = alive.lock();
    if (!sampled) return;
    State state(1);
    state[0].name = fmt::format("{}@{}", model, step);
    state[0].spans = masters;
    (*sampled)[model] = {
        Sampling(state, [&](Device& device) { return agent_.trainer().current_stream(device); })};
  };
}

std::vector<Sampling> ReplicaCheck::recent_samples() {
  std::erase_if(*sampled_, [](const auto& one) { return one.second.marks >= kMarksPerSample; });
  std::vector<Sampling> recent;
  for (auto& [model, sampled] : *sampled_) {
    ++sampled.marks;
    recent.push_back(sampled.sampling);
  }
  return recent;
}

void ReplicaCheck::before_step(const Object& optimizer) {
  if (!is_on_) return;
  Counts& counts = counts_[optimizer.name];
  ++counts.fences;
  const std::uint64_t doubts = *doubts_;
  const bool is_in_doubt = std::exchange(counts.doubts, doubts) != doubts;
  if (is_in_doubt || std::ranges::count(kComparedSteps, counts.steps - counts.start + 1) > 0) {
    Replicas replicas = sample(optimizer.name);
    replicas.number = restarts_ << 40 | counts.fences;
    const ReplicaVerdict verdict = agent_.compare(replicas);
    if (!verdict.conflict.empty()) throw conflict_error(verdict.conflict);
    if (!verdict.difference.empty()) {
      throw Error(
          SK_ERROR_RANKS,
          "the weights that '{}' steps are not sharded, yet they or its state are not the "
          "same on all ranks: {}. A checkpoint would have only one rank's. Wrap the model "
          "in DDP or FSDP. If they are shards, make them DTensors or use declare_shard(), "
          "and if they are a pipeline's layers, give their global names with stage(). "
          "DDP leaves out a weight that is "
          "frozen when it wraps the model, so wrap it again after unfreezing one. A strategy "
          "that lets them differ must declare that. If one "
          "rank's weights will do for all, as with local SGD or DDP's join(), set "
          "checkpoint.check_replicas = false",
          optimizer.name, verdict.difference);
    }
    if (!verdict.lacking.empty()) {
      const std::string lack =
          fmt::format("'{}' is not tracked on {}", optimizer.name, list_ranks(verdict.lacking));
      if (optimizer.has(SK_OBJECT_SHARDED)) {
        throw Error(SK_ERROR_RANKS,
                    "{}, and it is sharded; track it on all ranks. A stage with no trained "
                    "weights can make one with an empty group, as in AdamW([{{\"params\": []}}])",
                    lack);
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
  std::vector<const Tensor*> parts;
  for (const Tensor& tensor : stepped.objects.at(0).tensors) {
    if (tensor.finds_replicas && !tensor.views.empty()) parts.push_back(&tensor);
  }
  if (weights.empty() && parts.empty()) return {optimizer};
  std::ranges::sort(weights, {}, [](const Tensor& one) { return one.info.name; });
  const std::size_t length = (weights.size() + kMostRuns - 1) / kMostRuns;
  State runs;
  for (std::size_t i = 0; i < weights.size(); ++i) {
    if (i % length == 0) runs.push_back({.name = std::string(key_of(weights[i].info.name))});
    runs.back().tensors.push_back(std::move(weights[i]));
  }
  agent_.timeline().add_devices_of(stepped.objects);
  agent_.wait_for_devices();
  const Samples samples = sample_replicated(runs);
  Replicas replicas{optimizer, 0, {samples.begin(), samples.end()}};
  const std::vector<std::uint64_t> digests = digest_each(parts, true);
  for (std::size_t i = 0; i < parts.size(); ++i) {
    replicas.parts[std::string(key_of(show_part(*parts[i])))] = digests[i];
  }
  return replicas;
}

void check_equal_masters(const std::vector<Samples>& by_rank) {
  std::vector<int> others;
  for (int rank = 1; rank < std::ssize(by_rank); ++rank) {
    if (!agree(by_rank[0], by_rank[rank])) others.push_back(rank);
  }
  if (others.empty()) return;
  throw Error(SK_ERROR_RANKS,
              "the strategy keeps weights whole on every rank, yet on {} they are not the same as "
              "on rank 0. A checkpoint would have only one rank's. A strategy that lets them "
              "differ must declare that, and a script must change them on all ranks alike. If one "
              "rank's weights will do for all, set checkpoint.check_replicas = false",
              list_ranks(others));
}

Error conflict_error(const std::string& conflict) {
  return {SK_ERROR_RANKS,
          "{}. If each stage or rank numbers its layers or experts from 0, give their global names "
          "with stage() or declare_shard(). If they are replicas or tied weights, keep them in "
          "sync, or have their strategy declare that they differ; if one rank's will do for all, "
          "set checkpoint.check_replicas = false",
          conflict};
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
