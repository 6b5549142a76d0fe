// Removing a checkpoint without hiding what then has to stay. It follows no symbolic link.
#pragma once

#include "store/catalog.h"

namespace shardkeep {

// It is whole or absent at every moment, even after a crash. One that cannot be removed keeps its
// name. Unless it `takes_foreign_files`, what others added stays, and so does the directory.
void remove_checkpoint(FileSystem& files, const Listing& checkpoint, bool takes_foreign_files);

}  // namespace shardkeep
