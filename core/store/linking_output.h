#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>

#include "store/file_system.h"

namespace shardkeep {

// Writes a file from start to end, or hard-links an earlier file that turns out to have the same
// bytes. Nothing is written while the bytes match. Comparing them, not a recorded checksum, means
// that an earlier file that was altered is never linked, and that no second pass is needed over a
// snapshot that is larger than the pool.
class LinkingOutput {
 public:
  LinkingOutput(FileSystem& files, Path path, std::uint64_t bytes,
                const std::optional<Path>& earlier);

  void append(const std::byte* data, std::size_t bytes);
  void finish();

 private:
  bool matches_earlier(const std::byte* data, std::size_t bytes);
  void start_writing();

  FileSystem& files_;
  const Path path_;
  std::uint64_t position_ = 0;
  std::unique_ptr<InputFile> earlier_;  // set while all bytes so far match it
  std::unique_ptr<OutputFile> output_;  // set from then on
};

}  // namespace shardkeep
