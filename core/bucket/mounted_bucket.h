// A bucket that is mounted as a folder, as by mountpoint-s3, gcsfuse, s3fs or rclone.
#pragma once

#include "bucket/bucket.h"
#include "io/file_system.h"
#include "io/mounts.h"

namespace shardkeep {

class MountedBucket final : public Bucket {
 public:
  MountedBucket(FileSystem& files, BucketMount mount) : files_(files), mount_(mount) {}

  std::optional<FileStatus> status(const Path& path) override { return files_.status(path); }
  std::vector<std::string> list(const Path& directory) override { return files_.list(directory); }
  std::unique_ptr<InputFile> open(const Path& path) override { return files_.open(path); }
  std::unique_ptr<OutputFile> create(const Path& path) override;
  void create_directory(const Path& path) override { create_directories(files_, path); }
  void remove(const Path& path) override { files_.remove(path); }
  void sync_file(const Path& path) override { files_.sync_file(path); }

  Tree list_tree(const Path& directory) override;
  void remove_file(const Path& path) override { files_.remove(path); }
  void tidy(const Path& directory) override;
  void move(const Path& from, const Path& to) override;

 private:
  class Output;

  FileSystem& files_;
  const BucketMount mount_;
};

}  // namespace shardkeep
