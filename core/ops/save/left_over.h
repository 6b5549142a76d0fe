// Dealing out the files of a local copy that an earlier job wrote, perhaps on other ranks.
#pragma once

#include "ops/rounds/rounds.h"
#include "ops/save/save_rounds.h"
#include "tier/local_tier.h"

namespace shardkeep {

// All ranks. Gives the files that this one is to drain. Rank 0 also gets the manifest, and its host
// the draft.
FilesByWriter share_out_left_over(Rounds& rounds, const LocalTier& tier, const FileSet& copy,
                                  Manifest& manifest);

}  // namespace shardkeep
