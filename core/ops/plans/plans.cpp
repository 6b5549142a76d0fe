#include "ops/plans/plans.h"

#include <map>
#include <set>

#include "state/coverage.h"

namespace shardkeep {
namespace {

class PlanMerger {
 public:
  void add(int rank, const ObjectReport& planned) {
    const Index& index = planned.index;
    for (const TensorInfo& info : index.tensors) declare(rank, info, planned.strategy);
    for (const Alias& alias : index.aliases) {
      if (aliases_.insert(alias.name).second) merged_.aliases.push_back(alias);
    }
    for (const Value& value : index.values) {
      if (!values_.try_emplace(value.name, merged_.values.size(), rank).second) continue;
      merged_.values.push_back(value);
    }
    for (const ObjectReport::Piece& piece : planned.pieces) {
      tensors_.at(index.tensors.at(piece.tensor).name)
          .boxes.push_back({{piece.offsets, piece.sizes}, fmt::format("rank {}", rank)});
    }
  }

  MergedPlans finish() && {
    for (const TensorInfo& info : merged_.tensors) {
      Declared& declared = tensors_.at(info.name);
      const auto fault =
          find_coverage_fault(info.shape, element_count(info.shape), std::move(declared.boxes));
      if (!fault) continue;
      throw Error(SK_ERROR_PLUGIN,
                  "in the plan of strategy '{}' for {}, {}. Either the ranks' shards do not fit "
                  "together, or not "
                  "all ranks track '{}', or the strategy is wrong",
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

PlanReport report_plan(const std::vector<PlannedObject>& plan) {
  PlanReport report;
  for (const PlannedObject& planned : plan) {
    ObjectReport& entry = report.emplace_back(ObjectReport{.strategy = planned.strategy});
    entry.index.add(*planned.object);
    for (const HeldPiece& piece : planned.pieces) {
      const std::size_t tensor = piece.tensor - planned.object->tensors.data();
      entry.pieces.push_back({tensor, piece.view.box.offsets, piece.view.box.sizes});
    }
  }
  return report;
}

MergedPlans merge_plans(const std::vector<PlanReport>& reports) {
  PlanMerger merger;
  for (int rank = 0; rank < std::ssize(reports); ++rank) {
    for (const ObjectReport& planned : reports[rank]) merger.add(rank, planned);
  }
  return std::move(merger).finish();
}

Changes report_changes(const Mark& mark, const Samples& before_copy, const State& copied) {
  const Writes writes = count_writes(copied);
  const Samples marked = mark.samples.get();
  Changes report;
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
    // The same code writes to more tensors on one stage than on another.
    const bool is_split = std::ranges::find(copied, object, &Object::name)->has(SK_OBJECT_SPLIT);
    report[object] = {at_mark->second != sample, is_split ? 0 : added};
  }
  return report;
}

void check_changes(const std::vector<Changes>& reports) {
  std::map<std::string, std::map<Change, std::vector<int>>> objects;
  for (int rank = 0; rank < std::ssize(reports); ++rank) {
    for (const auto& [object, change] : reports[rank]) objects[object][change].push_back(rank);
  }
  for (const auto& [object, changes] : objects) {
    if (changes.size() == 1) continue;
    const auto& [least, behind] = *changes.begin();
    throw Error(SK_ERROR_RANKS,
                "the sharded state of '{}' has changed since the last step on {} {} on {}, so its "
                "pieces would be a mixture. Make the change on all ranks, with a barrier after the "
                "call if it comes next; if all ranks did make it, call mark() on all after it",
                object, list_ranks(changes.rbegin()->second),
                least.has_other_samples ? "more often than" : "but not", list_ranks(behind));
  }
}

}  // namespace shardkeep
