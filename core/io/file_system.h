// What a POSIX file system can do beyond Files. All of core's I/O goes through these interfaces, so
// that a test can fail any operation.
#pragma once

#include "io/files.h"

namespace shardkeep {

// Held until it is destroyed or its process dies.
class FileLock {
 public:
  virtual ~FileLock() = default;
};

// Thread-safe.
class FileSystem : public Files {
 public:
  // Atomic. Replaces a file.
  virtual void rename(const Path& from, const Path& to) = 0;
  // False if it is plain that this one name cannot be removed.
  virtual bool may_remove(const Path&) { return true; }
  // Makes the directory's names durable.
  virtual void sync_directory(const Path& path) = 0;

  // Creates a lock file with this process's identity in it, and holds it if the file system has
  // locks. Null if another's is there.
  virtual std::unique_ptr<FileLock> create_lock(const Path& path) = 0;
  // Null unless the file exists and it is certain that nobody holds it. That it is free proves
  // nothing of a holder on another host, since some file systems lock within one host only.
  virtual std::unique_ptr<FileLock> take_abandoned_lock(const Path& path) = 0;
  // Whether it is certain that somebody does.
  virtual bool is_locked(const Path&) { return false; }
};

FileSystem& posix_file_system();

// Writes a file anew, in order, over the pages that it has. Nobody may be reading it.
std::unique_ptr<OutputFile> write_over(const Path& path);

// Throws if it is empty, or a URL, which would be taken for a folder on this host.
void check_local_path(const Path& path);

// The one spelling of a path: a URL, or absolute with links resolved and no slash at the end.
Path absolute_path(const Path& path);

// With its parents, all durable.
void create_directories(FileSystem& files, const Path& path);

void remove_if_empty(FileSystem& files, const Path& directory);

}  // namespace shardkeep
