// Committing a checkpoint, and finishing what a crash interrupted in a checkpoint's directory.
#pragma once

#include "format/manifest.h"
#include "store/catalog.h"
#include "store/lineage.h"
#include "store/staging.h"

namespace shardkeep {

// The data files are in `staging` and durable. Sets the manifest's id, time and attachments, and
// its place after the checkpoints beside it. In place of one of the same step, it inherits the
// metrics that it lacks. One that `adds` also keeps the attachments of the one that it replaces.
// After a failure the target is wholly as it was, or wholly the new checkpoint once
// `complete_commit` has run.
void commit(FileSystem& files, Catalog& catalog, Lineage& lineage, Staging& staging,
            Manifest& manifest, bool adds = false);

// The head of the checkpoint there, if it is that of the save with this id.
std::optional<Listing> find_commit(FileSystem& files, const Path& target, const std::string& id);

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
