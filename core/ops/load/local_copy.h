// Taking a checkpoint from the local tier, where each host has a part of it.
#pragma once

#include "ops/load/choice.h"

namespace shardkeep {

// All ranks. Makes the choice, as choose_checkpoint does, if the path stands for the run, the hosts
// together have a whole copy, and the run's directory has none that is newer.
bool choose_local_copy(Job& job, Rounds& rounds, const std::optional<Path>& path, Choice& choice);

}  // namespace shardkeep
