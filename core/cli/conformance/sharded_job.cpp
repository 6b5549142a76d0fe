#include "cli/conformance/sharded_job.h"

#include "shardkeep/abi.hpp"

namespace shardkeep::conformance {
namespace {

Units units_of(const ToyModel& toy) {
  std::vector<sk_module> modules;
  modules.reserve(toy.parents.size());
  for (const std::size_t parent : toy.parents) {
    modules.push_back({sizeof(sk_module), SK_MODULE_CHOSEN, "Toy", parent});
  }
  std::vector<sk_parameter> parameters;
  parameters.reserve(toy.parameters.size());
  for (const ToyParameter& one : toy.parameters) {
    const std::uint32_t flags = one.trainable ? SK_PARAMETER_TRAINABLE : 0;
    parameters.push_back({sizeof(sk_parameter), flags, one.name.c_str(), "F32",
                          element_count(one.shape), one.module});
  }
  auto model = make_sized<sk_model>();
  model.modules = modules.data();
  model.module_count = modules.size();
  model.parameters = parameters.data();
  model.parameter_count = parameters.size();
  model.compute_dtype = toy.compute_dtype;
  return choose_units(model, Config());
}

}  // namespace

ShardedJob::ShardedJob(const Candidate& candidate, const ToyModel& model, int ranks)
    : turns_(ranks), shardings_(ranks) {
  for (int rank = 0; rank < ranks; ++rank) lenders_.emplace_back(turns_, meetings_, rank);
  refusal_ = candidate.create(ranks, strategies_);
  if (!refusal_) refusal_ = shard(model);
}

Refusal ShardedJob::shard(const ToyModel& model) {
  const Units units = units_of(model);
  std::vector<Error> refusals;
  turns_.run([&](int rank) {
    const Refusal refusal = refusal_of([&] {
      shardings_[rank] = std::make_unique<Sharding>(strategies_[rank], units,
                                                    lenders_[rank].table(), rank, turns_.ranks());
    });
    if (!refusal) return;
    refusals.push_back(*refusal);
    turns_.wait_until([&] { return std::ssize(refusals) == turns_.ranks(); },
                      fmt::format("has refused the model ({})", refusal->what()));
  });
  return refusals.empty() ? Refusal() : refusals.front();
}

void ShardedJob::run(const std::function<void(const ShardedRank&)>& script) {
  turns_.run([&](int rank) {
    script({rank, turns_.ranks(), *strategies_[rank], *shardings_[rank], lenders_[rank].memory()});
    shardings_[rank].reset();
    lenders_[rank].check_all_waited_for();
  });
}

}  // namespace shardkeep::conformance
