#include "ops/plans/plans.h"

#include <map>
#include <set>

#include "state/coverage.h"

namespace shardkeep {
namespace {

class PlanMerger {
 public:
  void add(int rank, const Json& planned) {
    const auto index = planned.get<Index>();
    for (const TensorInfo& info : index.tensors) declare(rank, info, planned.at("strategy"));
    for (const Alias& alias : index.aliases) {
      if (aliases_.insert(alias.name).second) merged_.aliases.push_back(alias);
    }
    for (const Value& value : index.values) {
      if (!values_.try_emplace(value.name, merged_.values.size(), rank).second) continue;
      merged_.values.push_back(value);
    }
    for (const Json& piece : planned.at("pieces")) {
      tensors_.at(index.tensors.at(piece.at(0)).name)
          .boxes.push_back({{piece.at(1), piece.at(2)}, fmt::format("rank {}", rank)});
    }
  }

  MergedPlans finish() && {
    for (const TensorInfo& info : merged_.tensors) {
      Declared& declared = tensors_.at(info.name);
      const auto fault =
          find_coverage_fault(info.shape, element_count(info.shape), std::move(declared.boxes));
      if (!fault) continue;
      throw Error(SK_ERROR_PLUGIN,
                  "in the plan of strategy '{}' for {}, {}. Either the strategy is wrong, or not "
                  "all ranks track '{}'",
                  declared.strategy, info.name, *fault, object_of(info.name));
    }
    const TensorsByName unambiguous(merged_, SK_ERROR_RANKS);
    return {std::move(merged_), std::move(values_)};
  }

 private:
  struct Declared {
    std::size_t position;
    int rank;
    std::string strategy;
    std::vector<OwnedBox> boxes;
  };

  void declare(int rank, const TensorInfo& info, const std::string& strategy) {
    const auto [declared, added] =
        tensors_.try_emplace(info.name, Declared{merged_.tensors.size(), rank, strategy, {}});
    if (added) return merged_.tensors.push_back(info);
    const TensorInfo& first = merged_.tensors[declared->second.position];
    if (first == info) return;
    throw Error(SK_ERROR_RANKS,
                "{} is {} {} on rank {} but {} {} on rank {}. Change sharded state on all ranks",
                info.name, first.dtype.name, show_shape(first.shape), declared->second.rank,
                info.dtype.name, show_shape(info.shape), rank);
  }

  Index merged_;
  std::map<std::string, Declared> tensors_;
  std::set<std::string> aliases_;
  decltype(MergedPlans::value_sources) values_;
};

}  // namespace

Json report_plan(const std::vector<PlannedObject>& plan) {
  Json report = Json::array();
  for (const PlannedObject& planned : plan) {
    Index index;
    index.add(*planned.object);
    Json& entry = report.emplace_back(index);
    entry["strategy"] = planned.strategy;
    Json& pieces = entry["pieces"] = Json::array();
    for (const HeldPiece& piece : planned.pieces) {
      pieces.push_back(Json::array({piece.tensor - planned.object->tensors.data(),
                                    piece.view.box.offsets, piece.view.box.sizes}));
    }
  }
  return report;
}

MergedPlans merge_plans(const std::vector<Json>& reports) {
  PlanMerger merger;
  for (int rank = 0; rank < std::ssize(reports); ++rank) {
    for (const Json& planned : reports[rank]) merger.add(rank, planned);
  }
  return std::move(merger).finish();
}

Json report_changes(const Mark& mark, const Samples& before_copy, const State& copied) {
  const Writes writes = count_writes(copied);
  const Samples marked = mark.samples.get();
  Json report = Json::object();
  for (const auto& [object, sample] : take_samples(copied)) {
    if (sample != before_copy.at(object)) {
      throw Error(SK_ERROR_RANKS,
                  "the sharded state of '{}' changed while it was being copied. Leave it alone on "
                  "all ranks until a barrier after the call, or with lazy snapshots the next step",
                  object);
    }
    const auto at_mark = marked.find(object);
    if (at_mark == marked.end()) continue;
    const auto added = static_cast<std::int64_t>(writes.at(object) - mark.writes.at(object));
    report[object] = std::pair(at_mark->second != sample, added);
  }
  return report;
}

void check_changes(const std::vector<Json>& reports) {
  using Change = std::pair<bool, std::int64_t>;
  std::map<std::string, std::map<Change, std::vector<int>>> objects;
  for (int rank = 0; rank < std::ssize(reports); ++rank) {
    for (const auto& item : reports[rank].items()) {
      objects[item.key()][item.value().get<Change>()].push_back(rank);
    }
  }
  for (const auto& [object, changes] : objects) {
    if (changes.size() == 1) continue;
    const auto& [least, behind] = *changes.begin();
    throw Error(SK_ERROR_RANKS,
                "the sharded state of '{}' has changed since the last step on {} {} on {}, so its "
                "pieces would be a mixture. Make the change on all ranks, with a barrier after the "
                "call if it comes next; if all ranks did make it, call mark() on all after it",
                object, list_ranks(changes.rbegin()->second),
                least.first ? "more often than" : "but not", list_ranks(behind));
  }
}

}  // namespace shardkeep
