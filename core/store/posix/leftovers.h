// Clearing what dead jobs left. It follows no symbolic link.
#pragma once

#include "staging/scratch.h"
#include "store/catalog.h"

namespace shardkeep {

// Finishes or removes what dead saves and prunings left in a run's directory and in the checkpoints
// in it. Tries each directory before it throws for one.
void clear_leftovers(FileSystem& files, Catalog& catalog, const Path& run,
                     const DeadJob& dead = std::nullopt);

}  // namespace shardkeep
