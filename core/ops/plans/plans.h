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

Json report_plan(const std::vector<PlannedObject>& plan);

struct MergedPlans {
  Index index;
  // By name: a value's position in the index, and the rank that it is taken from.
  std::map<std::string, std::pair<std::size_t, int>> value_sources;
};

// Throws unless the ranks agree on each tensor's dtype and shape, and their pieces cover it once.
MergedPlans merge_plans(const std::vector<Json>& reports);

// For each object that this rank can tell of, how its sharded state has changed since the mark.
// `before_copy` was sampled from `copied`, whose memory is sampled again now; a difference throws.
Json report_changes(const Mark& mark, const Samples& before_copy, const State& copied);

// Throws if an object changed on some ranks more than on others: its pieces would be a mixture.
void check_changes(const std::vector<Json>& reports);

}  // namespace shardkeep
