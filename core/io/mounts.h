// What the kind of a mount says of its promises.
#pragma once

#include <optional>
#include <string>

#include "io/file_system.h"

namespace shardkeep {

// Such as "/mnt/bucket (fuse.rclone)", if an fsync in that directory may return before the store
// behind the mount has the data.
std::optional<std::string> find_write_back_mount(const Path& directory);

// What a folder allows, if a bucket is mounted there.
struct BucketMount {
  bool renames_files = false;
};

// For a path that is about to be written. It goes by the mount's type, and by a trial, once for
// each device, of a directory's rename and of a write out of order.
std::optional<BucketMount> find_bucket_mount(Path path);

}  // namespace shardkeep
