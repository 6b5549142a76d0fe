#include "ops/plans/plan_cache.h"

#include "base/checksum.h"

namespace shardkeep {

std::uint64_t digest(const std::vector<PlannedObject>& plan) {
  Checksum sum;
  for (const auto& [object, strategy, pieces] : plan) {
    sum.add_field(strategy);
    sum.add_field(std::array{object->tensors.size(), object->aliases.size(), object->values.size(),
                             pieces.size()});
    for (const Tensor& tensor : object->tensors) {
      sum.add_field(tensor.info.name);
      sum.add_field(tensor.info.dtype.name);
      sum.add_field(tensor.info.shape);
      sum.add_field(std::array{tensor.frozen, tensor.replica == 0});
    }
    for (const Alias& alias : object->aliases) {
      sum.add_field(alias.name);
      sum.add_field(alias.target);
    }
    for (const Value& value : object->values) sum.add_field(value.name);
    for (const HeldPiece& piece : pieces) {
      sum.add_field(std::array{piece.tensor - object->tensors.data()});
      sum.add_field(piece.view.box.offsets);
      sum.add_field(piece.view.box.sizes);
    }
  }
  return sum.value();
}

std::optional<CachedPlan> PlanCache::report(const std::vector<PlannedObject>& plan,
                                            std::uint64_t digest) const {
  if (request_ == 0 || digest != digest_) return std::nullopt;
  CachedPlan cached{request_};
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
                      std::uint64_t digest) {
  request_ = request;
  digest_ = digest;
  values_.clear();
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
