#include "cli/conformance/arrangements.h"

#include <array>

#include "cli/conformance/sharded_job.h"

namespace shardkeep::conformance {
namespace {

std::string key_at(std::size_t index) { return fmt::format("tensor{}", index); }

// As FSDP and DeepSpeed cut: equal runs, of which the last are short or empty.
Tensor::FlatRange run_of(std::int64_t count, int part, int parts) {
  const std::int64_t run = (count + parts - 1) / parts;
  const std::int64_t begin = std::min(count, run * part);
  return {begin, std::min(run, count - begin)};
}

Box slab_of(const Shape& shape, std::size_t dimension, int part, int parts) {
  const auto [begin, count] = run_of(shape[dimension], part, parts);
  Box box = Box::whole(shape);
  box.offsets[dimension] = begin;
  box.sizes[dimension] = count;
  return box;
}

Tensor& add_cut(Holding& holding, Cut cut, std::size_t index, const Shape& shape, int rank,
                int ranks) {
  constexpr std::array kDtypes{"F32", "BF16", "I64"};
  const char* dtype = kDtypes.at(index % kDtypes.size());
  const std::string key = key_at(index);
  if (cut == Cut::kFlat) {
    return holding.add_flat(key, dtype, shape, run_of(element_count(shape), rank, ranks));
  }
  if (cut == Cut::kReplicated || shape.empty()) return holding.add_whole(key, dtype, shape);
  if (cut == Cut::kOwners) {
    const bool owns = static_cast<int>(index) % ranks == rank;
    return holding.add_box(key, dtype, shape, Box::whole(owns ? shape : Shape(shape.size())));
  }
  const int replicas = cut == Cut::kRowsTwice && ranks % 2 == 0 ? 2 : 1;
  const int parts = ranks / replicas;
  const std::size_t dimension = cut == Cut::kColumns ? shape.size() - 1 : 0;
  Tensor& tensor =
      holding.add_box(key, dtype, shape, slab_of(shape, dimension, rank % parts, parts));
  tensor.replica = rank / parts;
  tensor.replicas = replicas;
  return tensor;
}

bool is_frozen(const Arrangement& arrangement, std::size_t index) {
  return arrangement.kind == SK_KIND_MODEL && index == 1;
}

Refusal cut_by_the_plugin(const Candidate& candidate, const Arrangement& arrangement,
                          const std::vector<Shape>& shapes, ArrangedObject& arranged) {
  ToyModel model{.parents = std::vector<std::size_t>(shapes.size())};
  for (std::size_t i = 0; i < shapes.size(); ++i) {
    model.parameters.push_back({key_at(i), shapes[i], i, !is_frozen(arrangement, i)});
  }
  ShardedJob job(candidate, model, static_cast<int>(arranged.holdings.size()));
  if (job.refusal()) return job.refusal();
  job.run([&](const ShardedRank& self) {
    for (std::size_t i = 0; i < shapes.size(); ++i) {
      Holding& holding = arranged.holdings[self.rank];
      holding.add_masters(key_at(i), shapes[i], self.sharding.placements()[i]).frozen =
          is_frozen(arrangement, i);
    }
  });
  arranged.strategies = job.strategies();
  return std::nullopt;
}

}  // namespace

std::string Arrangement::describe() const {
  constexpr std::array kCuts{"replicated",
                             "cut into rows",
                             "cut into columns",
                             "cut into flat ranges",
                             "cut into rows in two groups",
                             "with one owner for each tensor",
                             "as the plugin lays it out"};
  return fmt::format("{} of type '{}' {}", kind == SK_KIND_MODEL ? "a model" : "an optimizer",
                     distributed_type, kCuts.at(static_cast<std::size_t>(cut)));
}

std::vector<Arrangement> arrangements_for(const Candidate& candidate) {
  std::vector<Arrangement> arrangements;
  const std::string own_type = own_distributed_type(candidate.plugin.name);
  for (const std::uint32_t kind : {SK_KIND_MODEL, SK_KIND_OPTIMIZER}) {
    for (const std::string& type : candidate.plugin.distributed_types) {
      for (const Cut cut : {Cut::kReplicated, Cut::kRows, Cut::kColumns, Cut::kFlat,
                            Cut::kRowsTwice, Cut::kOwners}) {
        arrangements.push_back({type, kind, cut});
      }
    }
    if (candidate.trains()) arrangements.push_back({own_type, kind, Cut::kByThePlugin});
  }
  return arrangements;
}

Refusal arrange(const Candidate& candidate, const Arrangement& arrangement,
                const std::vector<Shape>& shapes, int ranks, ArrangedObject& arranged) {
  arranged = {};
  for (int rank = 0; rank < ranks; ++rank) {
    Holding& holding =
        arranged.holdings.emplace_back(arrangement.kind, arrangement.distributed_type);
    for (std::size_t i = 0; arrangement.cut != Cut::kByThePlugin && i < shapes.size(); ++i) {
      add_cut(holding, arrangement.cut, i, shapes[i], rank, ranks).frozen =
          is_frozen(arrangement, i);
    }
    holding.add_whole("count", "I64", {});
  }
  return arrangement.cut == Cut::kByThePlugin
             ? cut_by_the_plugin(candidate, arrangement, shapes, arranged)
             : candidate.create(ranks, arranged.strategies);
}

}  // namespace shardkeep::conformance
