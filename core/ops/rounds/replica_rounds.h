// The rounds in which the ranks find out which of them hold the same parts, and compare those.
#pragma once

#include "ops/plans/replicas.h"
#include "ops/rounds/rounds.h"

namespace shardkeep {

// All ranks. Gives each part of the state its replicas. If it `compares`, it throws for a part
// whose holders have different values. On a GPU that takes a copy, so only parts that are not
// `known` are read in full there.
void settle_replicas(Rounds& rounds, State& state, KnownHolders& known, bool compares);

}  // namespace shardkeep
