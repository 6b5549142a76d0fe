// The checks that rank 0 makes on what all ranks offer, in saves and gathers alike.
#pragma once

#include <map>
#include <vector>

#include "base/json.h"
#include "state/index.h"
#include "strategy/strategy.h"
#include "trainer/progress.h"

namespace shardkeep {

// What one rank contributes of one object.
struct PlannedObject {
  const Object* object = nullptr;
  std::string strategy;
  std::vector<HeldPiece> pieces;
};

// What rank 0 needs to know of that.
struct ObjectReport {
  struct Piece {
    std::size_t tensor = 0;  // in the index
    Shape offsets;
    Shape sizes;
    SHARDKEEP_FIELDS(tensor, offsets, sizes)
  };
  Index index;
  std::string strategy;
  std::vector<Piece> pieces;
  SHARDKEEP_FIELDS(index, strategy, pieces)
};
using PlanReport = std::vector<ObjectReport>;

PlanReport report_plan(const std::vector<PlannedObject>& plan);

struct MergedPlans {
  Index index;
  // By name: a value's position in the index, and the rank that it is taken from.
  std::map<std::string, std::pair<std::size_t, int>> value_sources;
};

// Throws unless the ranks agree on each tensor's dtype and shape, and their pieces cover it once.
MergedPlans merge_plans(const std::vector<PlanReport>& reports);

// Of an object's sharded state on one rank, since the mark.
struct Change {
  bool has_other_samples = false;
  std::int64_t writes = 0;

  auto operator<=>(const Change&) const = default;
  SHARDKEEP_FIELDS(has_other_samples, writes)
};
using Changes = std::map<std::string, Change>;

// For each object that this rank can tell of.
// `before_copy` was sampled from `copied`, whose memory is sampled again now; a difference throws.
Changes report_changes(const Mark& mark, const Samples& before_copy, const State& copied);

// Throws if an object changed on some ranks more than on others: its pieces would be a mixture.
void check_changes(const std::vector<Changes>& reports);

}  // namespace shardkeep
