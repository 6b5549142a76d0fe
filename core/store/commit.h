// Committing a checkpoint, and removing what it supersedes.
#pragma once

#include <cstdint>

#include "store/catalog.h"
#include "store/manifest.h"
#include "store/staging.h"

namespace shardkeep {

// The data files are in `staging` and durable. Sets the manifest's id, sequence number, time and
// attachments. After a failure the target is wholly as it was, or wholly the new checkpoint once
// `complete_commit` has run. One that `adds` keeps the attachments of the one that it replaces.
void commit(FileSystem& files, Catalog& catalog, Staging& staging, Manifest& manifest,
            bool adds = false);

// Puts in place the attachments of a save that died just after its commit point.
void complete_commit(FileSystem& files, const Listing& checkpoint);

// Removes the data files in a checkpoint's directory that its manifest does not list: those of a
// checkpoint that it replaced, or of a save that died there. Call it while a merged staging
// keeps other jobs out.
void remove_superseded_files(FileSystem& files, const Path& checkpoint, const Manifest& manifest);

// Removes all but `keep` numbered checkpoints beside `saved`, if that is one itself. Those that
// stay are `saved`, `spared` (which may be empty) even if that makes one too many, and the newest.
void prune(FileSystem& files, Catalog& catalog, const Path& saved, std::int64_t keep,
           const Path& spared = {});

}  // namespace shardkeep
