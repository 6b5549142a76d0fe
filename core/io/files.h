// Reading and writing files, as far as any store allows it. A failure throws an Error with
// SK_ERROR_IO that names the path and the cause.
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

#include "base/error.h"
#include "base/fields.h"

namespace shardkeep {

using Path = std::filesystem::path;

// The code of an Error that stays within core: the checkpoint was pruned, saved over or written to
// while it was read, so the reader begins again.
inline constexpr std::uint32_t kTakenAway = 1000;
Error taken_away(const Path& path);

struct FileStatus {
  bool is_directory = false;  // after following links
  bool is_link = false;
  std::uint64_t size = 0;
  std::uint64_t inode = 0;
  std::int64_t changed_ns = 0;
  std::int64_t modified_ns = 0;  // 0 if it is not known
  std::string version;           // of an object in a bucket

  bool operator==(const FileStatus&) const = default;
  SHARDKEEP_FIELDS(is_directory, is_link, size, inode, changed_ns, modified_ns, version)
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
  // Likewise, but never reads ahead or keeps a copy. For several threads at once.
  virtual void fetch(std::uint64_t offset, void* data, std::size_t bytes) {
    read(offset, data, bytes);
  }
  // As `read`, but shows them to `visit` in runs, which may spare a copy. Each but the last is a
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

// Thread-safe.
class Files {
 public:
  virtual ~Files() = default;

  // Nothing if there is no such file or directory.
  virtual std::optional<FileStatus> status(const Path& path) = 0;
  // Sorted. Empty if there is no such directory.
  virtual std::vector<std::string> list(const Path& directory) = 0;
  // Likewise, but it may leave out plain files.
  virtual std::vector<std::string> list_folders(const Path& directory) { return list(directory); }

  virtual std::unique_ptr<InputFile> open(const Path& path) = 0;
  // For one whose status is known, which spares a bucket a request.
  virtual std::unique_ptr<InputFile> open_known(const Path& path, const FileStatus&) {
    return open(path);
  }
  // The file must be new.
  virtual std::unique_ptr<OutputFile> create(const Path& path) = 0;
  // For a file that several write at once, each in places of its own. Only a folder allows that.
  virtual std::unique_ptr<OutputFile> create_jointly(const Path& path) {
    throw Error(SK_ERROR_INTERNAL, "{} cannot have several writers", path.string());
  }
  // It may exist already; its parent must.
  virtual void create_directory(const Path& path) = 0;
  // A file, a link or a whole tree. It need not exist.
  virtual void remove(const Path& path) = 0;
  // Makes durable what others have written to a file.
  virtual void sync_file(const Path& path) = 0;
};

// By their spelling. A directory is within itself.
bool is_within(const Path& inner, const Path& outer);

std::string read_whole_file(Files& files, const Path& path, std::uint64_t max_bytes);
void write_whole_file(Files& files, const Path& path, std::string_view content);

}  // namespace shardkeep
