// Files that the trainer writes itself, and that commit with a checkpoint. They keep the names that
// they were given, so unlike data files they cannot lie beside those that they replace. Nothing
// here follows a symbolic link.
#pragma once

#include <vector>

#include "base/text.h"
#include "format/manifest.h"
#include "io/file_system.h"

namespace shardkeep {

// Makes a tree durable and describes what is in it. Throws if it takes a name that is Shardkeep's.
std::vector<Attachment> seal_attachments(FileSystem& files, const Path& tree);

Names paths_of(const std::vector<Attachment>& attached);

// Throws if `move_tree` would meet a file where it has a directory, or the reverse.
void check_fit(FileSystem& files, const Path& tree, const Path& directory);

// Moves what is in `tree` durably to the same places in `directory`, and removes `tree`. After a
// crash it can be run again.
void move_tree(FileSystem& files, const Path& tree, const Path& directory);

// Removes the files with these relative paths, and the directories that this empties. It goes by
// what it finds in `directory`, so no path can lead out of it. The removals are durable once that
// is synced. After a crash it can be run again.
void remove_attachments(FileSystem& files, const Path& directory, const Names& paths);

// Whether a checkpoint's directory has anything that its manifest does not list.
bool has_foreign_files(FileSystem& files, const Path& checkpoint, const Manifest& manifest);

}  // namespace shardkeep
