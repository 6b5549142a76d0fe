// The checks that rank 0 makes on what all ranks offer, in saves and gathers alike.
#pragma once

#include <vector>

#include "base/json.h"
#include "state/digest.h"
#include "state/index.h"
#include "strategy/strategy.h"

namespace shardkeep {

// What one rank contributes of one object.
struct PlannedObject {
  const Object* object = nullptr;
  std::string strategy;
  std::vector<HeldPiece> pieces;
};

Json report_plan(const std::vector<PlannedObject>& plan);

// Throws unless the ranks agree on each tensor's dtype and shape, and their pieces cover it once.
Index merge_plans(const std::vector<Json>& reports);

// For each object that this rank can tell of, whether its sharded state differs from the mark's.
Json report_changes(const Samples& at_mark, const State& now);

// Throws if an object changed on some ranks and not on others: its pieces would be a mixture.
void check_changes(const std::vector<Json>& reports);

}  // namespace shardkeep
