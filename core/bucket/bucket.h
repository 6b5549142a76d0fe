// Files of which one can ask no more than of an object store: each appears whole when it is
// finished, is written in order, and cannot be renamed or locked.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "io/files.h"

namespace shardkeep {

// How many small requests are under way at once.
inline constexpr std::size_t kParallelRequests = 24;

// Thread-safe. `create` replaces a file as its output is finished, and makes its directories.
class Bucket : public Files {
 public:
  // A small file, as it was at one time.
  struct Record {
    std::string content;
    std::string version;
  };
  using Tree = std::map<std::string, FileStatus>;  // by relative path

  // As `create`, for a file that may be far larger than a data file.
  virtual std::unique_ptr<OutputFile> create_sized(const Path& path, std::uint64_t /*bytes*/) {
    return create(path);
  }
  // All files below it.
  virtual Tree list_tree(const Path& directory) = 0;
  // At least those that are right in it.
  virtual Tree list_top(const Path& directory) { return list_tree(directory); }
  // It need not exist.
  virtual void remove_file(const Path& path) = 0;
  // Where directories are real: removes this one if it has no files.
  virtual void tidy(const Path& /*directory*/) {}
  virtual void copy(const Path& from, const Path& to);
  virtual void move(const Path& from, const Path& to);
  // Of files whose paths begin with this text.
  virtual void abort_uploads(const Path& /*prefix*/) {}

  // Nothing if there is no such file.
  virtual std::optional<Record> get(const Path& path, std::uint64_t max_bytes);
  // Writes it only if it is as `expected`, where nothing stands for no file. Unless the store can
  // do that in one step, it looks first, and so two writers may both succeed.
  virtual std::optional<Record> put_if(const Path& path, std::string content,
                                       const std::optional<Record>& expected);
};

}  // namespace shardkeep
