#include "ops/plans/plan_merge.h"

#include <numeric>
#include <unordered_set>

#include "base/checksum.h"
#include "state/coverage.h"

namespace shardkeep {
namespace {

// Beyond that, a reader is served as well by the files' headers.
constexpr std::size_t kMostStoredRuns = 1 << 18;

// Each piece's data file, offsets and sizes.
using Cut = std::vector<std::tuple<std::string, Shape, Shape>>;

std::uint64_t digest_index(const std::vector<PlannedObject>& plan) {
  WireWriter all;
  for (const auto& [object, strategy, pieces] : plan) {
    all.put(std::tuple(strategy, object->tensors.size(), object->values.size()));
    for (const Tensor& tensor : object->tensors) all.put(tensor.info);
    for (const Value& value : object->values) all.put(value.name);
    all.put(object->aliases);
  }
  return hash_of(all.take());
}

class IndexMerger {
 public:
  // Gives the position of each of its tensors in the result. It must outlive the merger.
  std::vector<std::uint32_t> add(int rank, PlanDetails& details) {
    std::vector<std::uint32_t> positions;
    for (auto& [strategy, index] : details.objects) {
      for (const TensorInfo& info : index.tensors)
        positions.push_back(declare(rank, info, strategy));
      for (const Alias& alias : index.aliases) {
        if (aliases_.insert(alias.name).second) merged.index.aliases.push_back(alias);
      }
      for (Value& value : index.values) {
        std::vector<Value>& values = merged.index.values;
        if (merged.value_sources.try_emplace(value.name, values.size(), rank).second) {
          values.push_back(std::move(value));
        }
      }
    }
    return positions;
  }

  const std::string& strategy_of(const TensorInfo& info) const {
    return *tensors_.at(info.name).strategy;
  }

  MergedPlans merged;

 private:
  struct Declared {
    std::uint32_t position;
    int rank;
    const std::string* strategy;
  };

  std::uint32_t declare(int rank, const TensorInfo& info, const std::string& strategy) {
    std::vector<TensorInfo>& tensors = merged.index.tensors;
    const auto [declared, added] = tensors_.try_emplace(
        info.name, Declared{static_cast<std::uint32_t>(tensors.size()), rank, &strategy});
    if (added) tensors.push_back(info);
    const TensorInfo& first = tensors[declared->second.position];
    if (added || first == info) return declared->second.position;
    throw Error(SK_ERROR_RANKS,
                "{} is {} {} on rank {} but {} {} on rank {}. Change sharded state on all ranks",
                info.name, first.dtype.name, show_shape(first.shape), declared->second.rank,
                info.dtype.name, show_shape(info.shape), rank);
  }

  std::unordered_map<std::string_view, Declared> tensors_;
  std::unordered_set<std::string_view> aliases_;
};

// Tensors are of one kind if they have the same shape, and are in the same groups on every rank.
class TensorKinds {
 public:
  explicit TensorKinds(const std::vector<TensorInfo>& tensors) {
    std::map<Shape, std::size_t> of_shape;
    for (const TensorInfo& info : tensors) {
      const auto [kind, is_new] = of_shape.try_emplace(info.shape, kinds_.size());
      if (is_new) kinds_.emplace_back();
      of_tensor_.push_back(kind->second);
    }
  }

  // Those ranks all have these tensors as their group of that number.
  void note_group(const std::vector<int>& ranks, std::size_t group,
                  const std::vector<std::uint32_t>& members,
                  const std::vector<std::uint32_t>& positions) {
    std::map<std::size_t, std::size_t> narrower;
    for (const std::uint32_t member : members) {
      std::size_t& kind = of_tensor_[positions.at(member)];
      const auto [next, is_new] = narrower.try_emplace(kind, kinds_.size());
      if (is_new) kinds_.push_back({kind, &ranks, group});
      kind = next->second;
    }
  }

  std::size_t of(std::size_t tensor) const { return of_tensor_[tensor]; }

  // In the order of the ranks.
  std::vector<PieceRun> pieces(std::size_t kind, const std::vector<PlanOutline>& outlines) const {
    std::vector<PieceRun> found;
    for (; kinds_[kind].ranks != nullptr; kind = kinds_[kind].wider) {
      for (const int rank : *kinds_[kind].ranks) {
        for (auto& [part, offsets, sizes] :
             from_wire<Cut>(outlines[rank].cuts.at(kinds_[kind].group))) {
          found.push_back({std::move(part), rank, {std::move(offsets), std::move(sizes)}});
        }
      }
    }
    std::ranges::stable_sort(found, {}, &PieceRun::rank);
    return found;
  }

 private:
  struct Kind {
    std::size_t wider = 0;
    const std::vector<int>* ranks = nullptr;  // null for all tensors of a shape
    std::size_t group = 0;
  };

  std::vector<Kind> kinds_;
  std::vector<std::size_t> of_tensor_;
};

void check_coverage(const TensorInfo& info, const std::vector<PieceRun>& pieces,
                    const std::string& strategy) {
  std::vector<OwnedBox> boxes;
  boxes.reserve(pieces.size());
  for (const PieceRun& piece : pieces)
    boxes.push_back({piece.box, "rank " + std::to_string(piece.rank)});
  const auto fault = find_coverage_fault(info.shape, element_count(info.shape), std::move(boxes));
  if (!fault) return;
  throw Error(SK_ERROR_PLUGIN,
              "in the plan of strategy '{}' for {}, {}. Either the ranks' shards do not fit "
              "together, or not all ranks track '{}', or the strategy is wrong",
              strategy, info.name, *fault, object_of(info.name));
}

std::vector<Tiling> check_each_kind(const IndexMerger& merger, const TensorKinds& kinds,
                                    const std::vector<PlanOutline>& outlines) {
  const std::vector<TensorInfo>& tensors = merger.merged.index.tensors;
  std::vector<Tiling> tilings;
  std::unordered_map<std::size_t, std::size_t> tiling_of_kind;
  std::size_t runs = 0;
  for (std::uint32_t position = 0; position < tensors.size(); ++position) {
    const auto [tiling, is_new] = tiling_of_kind.try_emplace(kinds.of(position), tilings.size());
    if (is_new) {
      std::vector<PieceRun> pieces = kinds.pieces(tiling->first, outlines);
      check_coverage(tensors[position], pieces, merger.strategy_of(tensors[position]));
      std::erase_if(
          pieces, [&](const PieceRun& one) { return one.part.empty() || runs > kMostStoredRuns; });
      runs += tilings.emplace_back(Tiling{.runs = join_runs(std::move(pieces))}).runs.size();
    }
    tilings[tiling->second].tensors.push_back(position);
  }
  std::erase_if(tilings,
                [&](const Tiling& one) { return one.runs.empty() || runs > kMostStoredRuns; });
  return tilings;
}

}  // namespace

OwnPlan::OwnPlan(const std::vector<PlannedObject>& plan, const std::vector<std::string_view>& parts)
    : plan_(plan) {
  std::unordered_map<std::string, std::size_t> numbers;  // by shape and cut
  std::size_t tensors_before = 0;
  std::size_t pieces_before = 0;
  for (const PlannedObject& planned : plan) {
    const std::vector<HeldPiece>& pieces = planned.pieces;
    std::vector<std::uint32_t> order(pieces.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, {}, [&](std::uint32_t at) { return pieces[at].tensor; });
    for (auto next = order.begin(); next != order.end();) {
      const Tensor* tensor = pieces[*next].tensor;
      std::vector<std::tuple<std::string_view, const Shape&, const Shape&>> own;
      for (; next != order.end() && pieces[*next].tensor == tensor; ++next) {
        const Box& box = pieces[*next].view.box;
        own.emplace_back(parts.empty() ? "" : parts[pieces_before + *next], box.offsets, box.sizes);
      }
      const auto [number, is_new] =
          numbers.try_emplace(to_wire(std::tie(tensor->info.shape, own)), groups_.size());
      if (is_new) {
        groups_.emplace_back();
        outline_.cuts.push_back(to_wire(own));
      }
      groups_[number->second].push_back(tensors_before + (tensor - planned.object->tensors.data()));
    }
    tensors_before += planned.object->tensors.size();
    pieces_before += pieces.size();
  }
  outline_.index_digest = digest_index(plan);
  outline_.groups_digest = hash_of(to_wire(std::tie(outline_.index_digest, groups_)));
}

PlanDetails OwnPlan::details(const Informants& informants, int rank) const {
  PlanDetails details;
  if (informants.of_groups.contains(rank)) details.groups = groups_;
  if (!informants.of_index.contains(rank)) return details;
  for (const PlannedObject& planned : plan_) {
    Index& index = details.objects.emplace_back(planned.strategy, Index()).second;
    index.add(*planned.object);
    index.compact_values();
  }
  return details;
}

Informants choose_informants(const std::vector<PlanOutline>& outlines) {
  Informants informants;
  std::unordered_set<std::uint64_t> indexes;
  std::unordered_set<std::uint64_t> groups;
  for (int rank = 0; rank < std::ssize(outlines); ++rank) {
    if (indexes.insert(outlines[rank].index_digest).second) informants.of_index.add(rank);
    if (groups.insert(outlines[rank].groups_digest).second) informants.of_groups.add(rank);
  }
  return informants;
}

MergedPlans merge_plans(const std::vector<PlanOutline>& outlines,
                        std::vector<PlanDetails> details) {
  IndexMerger merger;
  std::unordered_map<std::uint64_t, std::vector<std::uint32_t>> positions;  // by the index's digest
  std::unordered_map<std::uint64_t, std::vector<int>> alike;                // by that of the groups
  for (int rank = 0; rank < std::ssize(outlines); ++rank) {
    const auto [its, is_new] = positions.try_emplace(outlines[rank].index_digest);
    if (is_new) its->second = merger.add(rank, details[rank]);
    alike[outlines[rank].groups_digest].push_back(rank);
  }
  TensorKinds kinds(merger.merged.index.tensors);
  for (const auto& [digest, ranks] : alike) {
    const auto& groups = details[ranks.front()].groups;
    for (std::size_t group = 0; group < groups.size(); ++group) {
      kinds.note_group(ranks, group, groups[group],
                       positions.at(outlines[ranks.front()].index_digest));
    }
  }
  merger.merged.tilings = check_each_kind(merger, kinds, outlines);
  const TensorsByName unambiguous(merger.merged.index, SK_ERROR_RANKS);
  return std::move(merger.merged);
}

}  // namespace shardkeep
