// Temporary directories and locks, and how to tell those of a dead job.
#pragma once

#include <chrono>
#include <memory>
#include <string>

#include "io/file_system.h"
#include "store/store.h"

namespace shardkeep {

// A commit takes seconds. NFS can keep the lock of a crashed host for good.
inline constexpr std::chrono::seconds kLockPatience{60};

// A directory named _shardkeep-<id>, removed with all that is in it when this is destroyed. For as
// long as it is in use, a lock file beside it is held.
class Scratch {
 public:
  // Also clears what it can of what dead jobs left in `parent`.
  Scratch(FileSystem& files, const Path& parent, std::string id = random_token(kIdDigits));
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

// Keeps other jobs from changing the checkpoint in an existing directory. Waits for one that is
// at it, and throws if that takes too long.
class CommitLock {
 public:
  CommitLock(FileSystem& files, const Path& directory,
             std::chrono::seconds patience = kLockPatience);
  ~CommitLock();
  CommitLock(const CommitLock&) = delete;
  CommitLock& operator=(const CommitLock&) = delete;

 private:
  FileSystem& files_;
  const Path path_;
  std::unique_ptr<FileLock> lock_;
};

// Removes the scratch directories and lock files in `parent` of jobs that are certain to be dead,
// and those in which nothing has been written for an hour. Tries each before it throws for one.
void clear_abandoned(FileSystem& files, const Path& parent, const DeadJob& dead = std::nullopt);

// For a caller that has other work. What stays is tried again by the next.
void try_to_clear_abandoned(FileSystem& files, const Path& parent);

// For another than its holder: from now on no path leads into that scratch directory.
void revoke_scratch(FileSystem& files, const Path& path);

}  // namespace shardkeep
