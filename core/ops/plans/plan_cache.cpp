#include "ops/plans/plan_cache.h"

#include "base/checksum.h"

namespace shardkeep {

std::uint64_t digest(const std::vector<PlannedObject>& plan) {
  WireWriter all;
  for (const auto& [object, strategy, pieces] : plan) {
    all.put(std::tuple(strategy, object->tensors.size(), object->values.size(), pieces.size()));
    for (const Tensor& tensor : object->tensors) {
      all.put(std::tuple<const TensorInfo&, bool, bool>(tensor.info, tensor.frozen,
                                                        tensor.replica == 0));
    }
    for (const Value& value : object->values) all.put(value.name);
    all.put(object->aliases);
    for (const auto& [tensor, view] : pieces) {
      all.put(tensor - object->tensors.data());
      all.put(std::tie(view.box.offsets, view.box.sizes));
    }
  }
  return hash_of(all.take());
}

std::optional<CachedPlan> PlanCache::report(const std::vector<PlannedObject>& plan,
                                            std::uint64_t digest) const {
  if (request_ == 0 || digest != digest_) return std::nullopt;
  CachedPlan cached{request_};
  if (!gives_values()) return cached;
  auto before = values_.begin();
  for (const PlannedObject& planned : plan) {
    for (const Value& value : planned.object->values) {
      if (value.json == *before++) continue;
      cached.changed_values[value.name] = parse_value(value).dump();
    }
  }
  return cached;
}

void PlanCache::agree(std::uint64_t request, const std::vector<PlannedObject>& plan,
                      std::uint64_t digest, bool gives_values) {
  request_ = request;
  digest_ = digest;
  values_.clear();
  if (!gives_values) return;
  for (const PlannedObject& planned : plan) {
    for (const Value& value : planned.object->values) values_.push_back(value.json);
  }
}

bool PlanCache::update(const std::vector<std::optional<CachedPlan>>& reports) {
  const auto is_cached = [&](const auto& one) { return one && one->request == request_; };
  const bool all_are = std::all_of(reports.begin(), reports.end(), is_cached);
  request_ = 0;
  for (int rank = 0; all_are && rank < std::ssize(reports); ++rank) {
    for (const auto& [name, json] : reports[rank].value().changed_values) {
      const auto [position, giver] = merged_.value_sources.at(name);
      if (giver == rank) merged_.index.values[position].json = json;
    }
  }
  return all_are;
}

void PlanCache::replace(MergedPlans merged) { merged_ = std::move(merged); }

}  // namespace shardkeep
