#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>

#include "io/files.h"

namespace shardkeep {

// Writes a file from start to end, or hard-links an earlier file that turns out to have the same
// bytes. Nothing is written while the bytes match. Comparing them, not a recorded checksum, means
// that an earlier file that was altered is never linked, and that no second pass is needed over a
// snapshot that is larger than the pool.
class LinkingOutput {
 public:
  // In place of comparing the bytes: whether all so far are the earlier file's.
  using Matches = std::function<bool(const InputFile& earlier)>;

  // One call may have to copy all bytes before it, and then tells `on_progress` as it goes.
  LinkingOutput(
      Files& files, Path path, std::uint64_t bytes, const std::optional<Path>& earlier,
      std::function<void()> on_progress = [] {}, Matches matches = nullptr);

  void append(const std::byte* data, std::size_t bytes);
  void finish();

 private:
  bool matches_earlier(const std::byte* data, std::size_t bytes);
  void start_writing();

  Files& files_;
  const Path path_;
  const std::function<void()> on_progress_;
  const Matches matches_;
  std::uint64_t position_ = 0;
  std::unique_ptr<InputFile> earlier_;  // set while all bytes so far match it
  std::unique_ptr<OutputFile> output_;  // set from then on
};

}  // namespace shardkeep
