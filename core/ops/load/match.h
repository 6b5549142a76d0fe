// Whether a checkpoint fits what a trainer wants to load it into.
#pragma once

#include "reading/checkpoint.h"

namespace shardkeep {

// Throws an Error with SK_ERROR_MISMATCH that lists the keys and shapes that differ. A model must
// take all of its stored keys, except for values whose keys start with '@', which are notes about
// it and no state. Another object may leave some to other ranks.
void check_match(const Checkpoint& checkpoint, const Object& destination);

// Throws if the object's state was saved for another layout of shards than the destination has.
void check_layout(const Checkpoint& checkpoint, const Object& destination, int ranks);

}  // namespace shardkeep
