// Replicas that may differ. The first is stored as any sharded state is, so every reader finds one
// whole model. The ranks of the later ones store their parts in their own files.
#pragma once

#include <string_view>

#include "state/index.h"
#include "state/state.h"

namespace shardkeep {

// "model" for "@strategy:model", which is the state of that model's strategy. Otherwise empty.
std::string_view model_of_strategy_state(std::string_view object);

// Takes the parts of later replicas out of an object, and leaves those of the first as the only
// ones. Returns them as this rank's own state.
Object set_later_replicas_aside(Object& object);

// For a load on the layout that saved: the entries of this rank's own replica, under their names.
Index find_own_replica(const Index& stored);

// Takes the tensors that `own` has out of a load's destination. Returns them as they are stored.
Object redirect_to_own_replica(Object& destination, const Index& own);

}  // namespace shardkeep
