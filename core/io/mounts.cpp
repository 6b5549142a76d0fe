#include "io/mounts.h"

#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <sys/vfs.h>

#include <algorithm>
#include <array>
#include <fstream>

#include "base/text.h"

namespace shardkeep {
namespace {

// The kernel hands an fsync to a FUSE program, which may do as it likes. These pass it on.
constexpr std::array<std::string_view, 5> kFaithfulTypes{"fuse.ceph-fuse", "fuse.fuse-overlayfs",
                                                         "fuse.glusterfs", "fuseblk", "virtiofs"};

}  // namespace

std::optional<std::string> find_write_back_mount(const Path& directory) {
  struct statfs system {};
  struct stat info {};
  if (::statfs(directory.c_str(), &system) != 0 || system.f_type != FUSE_SUPER_MAGIC ||
      ::stat(directory.c_str(), &info) != 0) {
    return std::nullopt;
  }
  const std::string device = fmt::format("{}:{}", major(info.st_dev), minor(info.st_dev));
  std::ifstream mounts("/proc/self/mountinfo");
  for (std::string line; std::getline(mounts, line);) {
    const Names fields = split_at(line, ' ');
    if (fields.at(2) != device) continue;
    const std::string& type = fields.at(std::ranges::find(fields, "-") - fields.begin() + 1);
    if (std::ranges::count(kFaithfulTypes, type) > 0) return std::nullopt;
    return fmt::format("{} ({})", fields.at(4), type);
  }
  return directory.string() + " (fuse)";
}

}  // namespace shardkeep
