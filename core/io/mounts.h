// What the kind of a mount says of its promises.
#pragma once

#include <optional>
#include <string>

#include "io/file_system.h"

namespace shardkeep {

// Such as "/mnt/bucket (fuse.rclone)", if an fsync in that directory may return before the store
// behind the mount has the data.
std::optional<std::string> find_write_back_mount(const Path& directory);

}  // namespace shardkeep
