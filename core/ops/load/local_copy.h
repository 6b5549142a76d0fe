// Taking a checkpoint from the local tier, where each host has a part of it.
#pragma once

#include "ops/load/choice.h"

namespace shardkeep {

// All ranks. Makes the choice, as choose_checkpoint does, if the path stands for the run, the hosts
// together have a whole copy, and the run's directory has none that is newer.
bool choose_local_copy(Job& job, Rounds& rounds, const std::optional<Path>& path, Choice& choice);

// All ranks, after they have loaded a checkpoint. If it is a local copy, and this job has the run's
// directory, gives those that still belong there, oldest first: that one, and any before it that a
// rule may keep.
std::vector<FileSet> find_left_over(Job& job, Rounds& rounds, const Checkpoint& loaded);

}  // namespace shardkeep
