// Committing a checkpoint, and finishing what a crash interrupted in a checkpoint's directory.
#pragma once

#include "format/manifest.h"
#include "staging/staging.h"
#include "store/store.h"

namespace shardkeep {

// As Transaction::commit. After a failure the target is wholly as it was, or wholly the new
// checkpoint once `complete_commit` has run.
void commit(FileSystem& files, Staging& staging, Manifest& manifest, bool adds);

// Puts in place the attachments of a save that died just after its commit point.
void complete_commit(FileSystem& files, const Listing& checkpoint);

// Removes the data files in a checkpoint's directory that its manifest does not list: those of a
// checkpoint that it replaced, or of a save that died there. Call it while a merged staging
// keeps other jobs out.
void remove_superseded_files(FileSystem& files, const Path& checkpoint, const Manifest& manifest);

// Finishes or undoes whatever commit or pruning was under way in a directory, whose CommitLock the
// caller holds. Returns the manifest there. If that is lost or damaged, nothing is removed.
std::optional<Manifest> settle(FileSystem& files, const Path& directory);

}  // namespace shardkeep
