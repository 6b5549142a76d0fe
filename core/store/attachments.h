// Files that the trainer writes itself, and that commit with a checkpoint. They keep the names that
// they were given, so unlike data files they cannot lie beside those that they replace.
#pragma once

#include <string>
#include <string_view>

#include "base/text.h"
#include "store/file_system.h"

namespace shardkeep {

// Makes a tree durable and returns the paths of its files, relative to it. Throws if it takes a
// name that is Shardkeep's.
Names seal_attachments(FileSystem& files, const Path& tree);

// The directory in a checkpoint where its attachments wait, from before the commit point until they
// are in place.
std::string pending_name(std::string_view id);
bool is_pending_name(std::string_view name);

// Throws if `move_tree` would meet a file where it has a directory, or the reverse.
void check_fit(FileSystem& files, const Path& tree, const Path& directory);

// Moves what is in `tree` to the same places in `directory`, and removes `tree`. After a crash it
// can be run again.
void move_tree(FileSystem& files, const Path& tree, const Path& directory);

// Removes the files with these relative paths, and the directories that this empties. It walks the
// directory and follows no link, so no path can lead out of it.
void remove_attachments(FileSystem& files, const Path& directory, const Names& paths);

}  // namespace shardkeep
