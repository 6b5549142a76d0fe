// All of core's file I/O goes through this interface, so that a test can fail any operation.
// A failure throws an Error with SK_ERROR_IO that names the path and the cause.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>
#include "base/fields.h"

namespace shardkeep {

using Path = std::filesystem::path;

struct FileStatus {
  bool is_directory = false;  // after following links
  bool is_link = false;
  std::uint64_t size = 0;
  std::uint64_t inode = 0;
  std::int64_t changed_ns = 0;
  std::int64_t modified_ns = 0;  // 0 if it is not known

  bool operator==(const FileStatus&) const = default;
  SHARDKEEP_FIELDS(is_directory, is_link, size, inode, changed_ns, modified_ns)
};

// Differs for another file, and for one that has been written to. A new or lost name changes
// nothing.
using FileStamp = std::array<std::uint64_t, 3>;

class InputFile {
 public:
  virtual ~InputFile() = default;
  // As it was opened.
  virtual std::uint64_t size() const = 0;
  // As it is now.
  virtual FileStamp stamp() const { return {size()}; }
  // Whether it can still be read once another host has removed its last name.
  virtual bool outlasts_removal() const { return true; }
  // Reads all of the bytes, or throws.
  virtual void read(std::uint64_t offset, void* data, std::size_t bytes) = 0;
  // Likewise, but shows them to `visit` in runs, which may spare a copy. Each but the last is a
  // multiple of 4096 bytes.
  using Visit = std::function<void(std::span<const std::byte> run)>;
  virtual void scan(std::uint64_t offset, std::uint64_t bytes, const Visit& visit);
  // Gives this very file a second name. False if it is gone, or the file system will not.
  virtual bool link(const Path& name) = 0;
};

class OutputFile {
 public:
  virtual ~OutputFile() = default;
  virtual void write(std::uint64_t offset, const void* data, std::size_t bytes) = 0;
  // Makes the content durable, but not the name, and closes the file.
  virtual void finish() = 0;
};

// Held until it is destroyed or its process dies.
class FileLock {
 public:
  virtual ~FileLock() = default;
};

// Thread-safe.
class FileSystem {
 public:
  virtual ~FileSystem() = default;

  // Nothing if there is no such file.
  virtual std::optional<FileStatus> status(const Path& path) = 0;
  // Sorted. Empty if there is no such directory.
  virtual std::vector<std::string> list(const Path& directory) = 0;

  virtual std::unique_ptr<InputFile> open(const Path& path) = 0;
  // The file must be new.
  virtual std::unique_ptr<OutputFile> create(const Path& path) = 0;
  // It may exist already; its parent must.
  virtual void create_directory(const Path& path) = 0;
  // Atomic. Replaces a file.
  virtual void rename(const Path& from, const Path& to) = 0;
  // A file, a link or a whole tree. It need not exist.
  virtual void remove(const Path& path) = 0;
  // False if it is plain that this one name cannot be removed.
  virtual bool may_remove(const Path&) { return true; }
  // Makes durable what others have written to a file.
  virtual void sync_file(const Path& path) = 0;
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

// Throws if it is empty, or a URL, which would be taken for a folder on this host.
void check_local_path(const Path& path);

// The one spelling of a path: absolute, with links resolved and no slash at the end.
Path absolute_path(const Path& path);

// By their spelling. A directory is within itself.
bool is_within(const Path& inner, const Path& outer);

std::string read_whole_file(FileSystem& files, const Path& path, std::uint64_t max_bytes);
void write_whole_file(FileSystem& files, const Path& path, std::string_view content);

// With its parents, all durable.
void create_directories(FileSystem& files, const Path& path);

void remove_if_empty(FileSystem& files, const Path& directory);

}  // namespace shardkeep
