// The locks of posix_file_system(), as FileSystem describes them.
#pragma once

#include "io/file_system.h"

namespace shardkeep {

std::unique_ptr<FileLock> create_posix_lock(const Path& path);
std::unique_ptr<FileLock> take_abandoned_posix_lock(const Path& path);
bool is_posix_locked(const Path& path);

}  // namespace shardkeep
