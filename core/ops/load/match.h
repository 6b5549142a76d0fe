// Whether a checkpoint fits what a trainer wants to load it into.
#pragma once

#include <map>

#include "base/text.h"
#include "reading/tensor_source.h"

namespace shardkeep {

// The stored keys of each model that one rank does not hold.
using UnheldKeys = std::map<std::string, Names>;

// Throws an Error with SK_ERROR_MISMATCH that lists the keys and shapes that differ. A model must
// take all of its stored keys, except for values whose keys start with '@', which are notes about
// it and no state. A sharded one may leave some to other holders, and those are returned. Any other
// object may leave some to nobody.
Names check_match(const TensorSource& checkpoint, const Object& destination);

// Throws likewise for a key that no rank holds. Returns those that some rank does not.
UnheldKeys check_all_held(const TensorSource& checkpoint, const std::vector<UnheldKeys>& by_rank);

// Throws likewise if this rank takes one of those keys to be on every rank.
void check_only_shards_unheld(const TensorSource& checkpoint, const Object& destination,
                              const Names& unheld);

// Throws if the object's state was saved for another layout of shards than the destination has.
void check_layout(const TensorSource& checkpoint, const ObjectInfo& saved, int saved_by, int ranks,
                  const Object& destination);

// Whether this rank saved the object with the same `layout`.
bool has_layout_of(const TensorSource& checkpoint, const Object& object);

}  // namespace shardkeep
