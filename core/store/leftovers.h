// Clearing what dead jobs left. It follows no symbolic link.
#pragma once

#include "store/catalog.h"

namespace shardkeep {

// Finishes or removes what dead saves and prunings left in a run's directory and in the directories
// in it. With `trust_no_locks` the caller vouches that no save is under way there. Tries each
// directory before it throws for one.
void clear_leftovers(FileSystem& files, Catalog& catalog, const Path& run, bool trust_no_locks);

}  // namespace shardkeep
