#include "io/mounts.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <map>
#include <mutex>

#include "base/text.h"
#include "io/posix_descriptor.h"

namespace shardkeep {
namespace {

// The kernel hands an fsync to a FUSE program, which may do as it likes. These pass it on.
constexpr std::array<std::string_view, 5> kFaithfulTypes{"fuse.ceph-fuse", "fuse.fuse-overlayfs",
                                                         "fuse.glusterfs", "fuseblk", "virtiofs"};

// These pass the trial, but rename by copying.
constexpr std::array<std::string_view, 6> kBucketTypes{"blobfuse", "gcsfuse", "geesefs",
                                                       "goofys",   "rclone",  "s3fs"};

struct Trial {
  bool is_conclusive = false;
  std::optional<BucketMount> mount;
};

bool is_unsupported(int result) {
  return result < 0 && (errno == ENOTSUP || errno == ENOSYS || errno == EPERM || errno == EXDEV ||
                        errno == ESPIPE || errno == EINVAL);
}

Trial try_mount(const Path& directory) {
  const auto new_name = [&] {
    return directory /
           fmt::format("{}{}{}", kScratchPrefix, random_token(kIdDigits), kDoomedSuffix);
  };
  const Path first = new_name();
  const Path second = new_name();
  if (::mkdir(first.c_str(), 0700) != 0) return {};
  const int file = open_descriptor(first / "a", O_WRONLY | O_CREAT | O_EXCL);
  const bool needs_order = is_unsupported(static_cast<int>(::pwrite(file, "", 1, 1)));
  ::close(file);
  const bool renames_files =
      !is_unsupported(::rename((first / "a").c_str(), (first / "b").c_str()));
  const int renamed = ::rename(first.c_str(), second.c_str());
  const bool keeps_directories = is_unsupported(renamed);
  std::error_code ignored;
  std::filesystem::remove_all(renamed == 0 ? second : first, ignored);

  const std::string mount = find_write_back_mount(directory).value_or("");
  const auto is_its_type = [&](std::string_view type) {
    return mount.find(fmt::format("(fuse.{}", type)) != std::string::npos;
  };
  if (needs_order || keeps_directories || std::ranges::any_of(kBucketTypes, is_its_type)) {
    return {true, BucketMount{renames_files}};
  }
  return {renamed == 0};
}

}  // namespace

std::optional<BucketMount> find_bucket_mount(Path path) {
  // Never destroyed: a keeper's threads may still run while the process exits.
  static auto* const known = new std::map<dev_t, std::optional<BucketMount>>;
  static std::mutex mutex;
  struct stat info {};
  const auto is_directory = [&] {
    return ::stat(path.c_str(), &info) == 0 && S_ISDIR(info.st_mode);
  };
  while (!is_directory() && path.has_relative_path()) path = path.parent_path();
  std::unique_lock lock(mutex);
  if (known->contains(info.st_dev)) return known->at(info.st_dev);
  lock.unlock();
  const Trial trial = try_mount(path);
  lock.lock();
  if (trial.is_conclusive) known->emplace(info.st_dev, trial.mount);
  return trial.mount;
}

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
