// What a load does with the state that strategies keep for their models.
#pragma once

#include <vector>

#include "ops/rounds/rounds.h"
#include "reading/checkpoint.h"

namespace shardkeep {

// Adds the tracked state of each chosen model's strategy, as `saved` has it. If that is null, or
// has none of this strategy's, the state is offered with no distributed type, and so starts anew.
void add_strategy_states(std::vector<ObjectInfo>& chosen, const State& tracked,
                         const Manifest* saved);

// All ranks. Whether each gets its own replica back, and not the first. Warns a job that resumes of
// what it leaves behind.
bool resumes_own_replicas(Rounds& rounds, const Checkpoint& checkpoint,
                          const std::vector<ObjectInfo>& chosen, const State& tracked,
                          bool resumes);

}  // namespace shardkeep
