// Where files wait until they are whole, and the step that makes them visible.
#pragma once

#include <optional>
#include <string>

#include "base/text.h"
#include "format/names.h"
#include "io/file_system.h"
#include "staging/scratch.h"

namespace shardkeep {

class Staging {
 public:
  // Stages inside the target if it exists, since it may be a mount point, and else beside it.
  Staging(FileSystem& files, Path target, std::string id = random_token(kIdDigits));

  const std::string& id() const { return scratch_.id(); }
  const Path& path() const { return scratch_.path(); }
  const Path& target() const { return target_; }
  // Where the trainer may write attachments. It has the target's name, which scripts parse.
  Path draft() const;
  // For any rank, once that staging has failed.
  static void discard_draft(FileSystem& files, const Path& draft) noexcept;

  // These make the staged files, which are durable, visible in the target: `record` only after all
  // `others`. After a failure or a crash the target has the old record or the new one. The first
  // makes the staged files and the draft's the target, or returns false if that exists, and then
  // the other two follow.
  bool publish_as_new(const std::string& record);
  void lock_target();
  void publish_into_target(const Names& others, const std::string& record);

  // Whether the commit point is known to have been passed.
  bool is_published() const { return is_published_; }
  // Whether the target is locked: no other job publishes there until this is destroyed.
  bool is_merged() const { return target_lock_.has_value(); }

 private:
  void rename_with_record(const Path& from, const Path& to, const std::string& record);

  FileSystem& files_;
  const Path target_;
  Scratch scratch_;
  std::optional<CommitLock> target_lock_;
  bool is_published_ = false;
};

// Once it has been published. Whoever made the directories on the way to it, such as the script,
// has not synced them.
void make_way_durable(FileSystem& files, const Path& target);

}  // namespace shardkeep
