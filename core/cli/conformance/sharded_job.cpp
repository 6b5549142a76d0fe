#include "cli/conformance/sharded_job.h"

#include "cli/conformance/isolation.h"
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
    static constexpr std::int64_t kOfScalar = 0;  // a null shape would mean one dimension
    parameters.push_back({sizeof(sk_parameter), flags, one.name.c_str(), "F32",
                          element_count(one.shape), one.module, nullptr,
                          one.shape.empty() ? &kOfScalar : one.shape.data(),
                          static_cast<std::uint32_t>(one.shape.size())});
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

std::vector<std::uint32_t> hosts_of_two(int ranks) {
  std::vector<std::uint32_t> hosts(ranks);
  for (int rank = 0; rank < ranks; ++rank) hosts[rank] = rank / 2;
  return hosts;
}

ShardedJob::ShardedJob(const Candidate& candidate, const ToyModel& model,
                       const std::vector<std::uint32_t>& hosts)
    : references(hosts.size()),
      turns_(static_cast<int>(hosts.size())),
      shardings_(hosts.size()),
      replicas_(hosts.size()) {
  for (int rank = 0; rank < turns_.ranks(); ++rank) lenders_.emplace_back(turns_, meetings_, rank);
  refusal_ = candidate.create(turns_.ranks(), strategies_);
  if (!refusal_) refusal_ = shard(model, hosts);
}

Refusal ShardedJob::shard(const ToyModel& model, const std::vector<std::uint32_t>& hosts) {
  const Units units = units_of(model);
  std::vector<Error> refusals;
  turns_.run([&](int rank) {
    const ShardingSetup setup{
        .rank = rank, .hosts = hosts, .tracks_strategy = true, .on_misuse = [](const Error& error) {
          fail_check(error.what());
        }};
    const Refusal refusal = refusal_of([&] {
      shardings_[rank] =
          std::make_unique<Sharding>(strategies_[rank], units, lenders_[rank].table(), setup);
      for (const sk_placement& placement : shardings_[rank]->placements()) {
        if ((placement.flags & SK_PLACEMENT_REPLICAS_DIFFER) != 0)
          replicas_[rank] = placement.replica;
      }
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
    script(rank_at(rank));
    shardings_[rank].reset();
    lenders_[rank].check_all_waited_for();
  });
}

void ShardedJob::meet() {
  const int complete = (arrivals_++ / turns_.ranks() + 1) * turns_.ranks();
  turns_.wait_until([&] { return arrivals_ >= complete; },
                    "waits for the others to end their step");
}

ShardedRank ShardedJob::rank_at(int rank) {
  return {rank, turns_.ranks(), *strategies_[rank], *shardings_[rank], lenders_[rank].memory(),
          *this};
}

}  // namespace shardkeep::conformance
