// Where files wait until they are whole, and the step that makes them visible.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "base/text.h"
#include "store/file_system.h"

namespace shardkeep {

bool is_scratch_name(std::string_view name);

// A directory named _shardkeep-<id>, removed with all that is in it when this is destroyed. A lock
// file beside it tells a live one from what a dead job left.
class Scratch {
 public:
  // Also clears what dead jobs left in `parent`.
  Scratch(FileSystem& files, const Path& parent);
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  const std::string& id() const { return id_; }
  const Path& path() const { return path_; }

 private:
  FileSystem& files_;
  const std::string id_;
  const Path path_;
  std::unique_ptr<FileLock> lock_;
};

// Keeps other jobs from publishing in an existing directory.
class CommitLock {
 public:
  CommitLock(FileSystem& files, const Path& directory);
  ~CommitLock();
  CommitLock(const CommitLock&) = delete;
  CommitLock& operator=(const CommitLock&) = delete;

 private:
  FileSystem& files_;
  const Path path_;
  const std::unique_ptr<FileLock> lock_;
};

class Staging {
 public:
  // Stages inside the target if it exists, since it may be a mount point, and else beside it.
  Staging(FileSystem& files, Path target);

  const std::string& id() const { return scratch_.id(); }
  const Path& path() const { return scratch_.path(); }
  const Path& target() const { return target_; }
  // Where the trainer may write attachments. It has the target's name, which scripts parse.
  Path draft() const;
  // For any rank, once that staging has failed.
  static void discard_draft(FileSystem& files, const Path& draft) noexcept;

  // Makes the staged files, which are durable, visible in the target: `record` only after all
  // `others`. After a failure or a crash the target has the old record or the new one. If
  // that is an existing directory, the draft is left in it under its pending name.
  void publish(const Names& others, const std::string& record);

  // Whether `publish` went into an existing directory. If so, no other job publishes there until
  // this is destroyed.
  bool is_merged() const { return target_lock_.has_value(); }

 private:
  void make_durable(const Path& directory);
  bool rename_to_target();
  void move_into_target(Names others, const std::string& record);

  FileSystem& files_;
  const Path target_;
  Scratch scratch_;
  std::optional<CommitLock> target_lock_;
};

}  // namespace shardkeep
