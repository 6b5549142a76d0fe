// Committing a checkpoint, and removing what it supersedes.
#pragma once

#include <cstdint>

#include "store/catalog.h"
#include "store/manifest.h"
#include "store/staging.h"

namespace shardkeep {

// The data files are in `staging` and durable. Sets the manifest's id, sequence number and time.
// After a failure the target is wholly as it was, or wholly the new checkpoint.
void commit(FileSystem& files, Catalog& catalog, Staging& staging, Manifest& manifest);

// Removes the data files in a checkpoint's directory that its manifest does not list: those of a
// checkpoint that it replaced, or of a save that died there. Call it while a merged staging
// keeps other jobs out.
void remove_superseded_files(FileSystem& files, const Path& checkpoint, const Manifest& manifest);

// Removes all but the newest `keep` numbered checkpoints beside `saved`, if that is one itself.
void prune(FileSystem& files, Catalog& catalog, const Path& saved, std::int64_t keep);

}  // namespace shardkeep
