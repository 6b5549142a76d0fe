// One rank's share of a file that all ranks write.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "base/checksum.h"
#include "format/data_files.h"

namespace shardkeep {

// Borrows the runs.
class JointOutput {
 public:
  JointOutput(Files& files, Path path, std::span<const FileRun> runs);

  void append(std::span<const std::byte> bytes);
  void finish() { file_->finish(); }
  std::string checksum() const { return sum_.text(); }  // of this share

  // Once all have finished. A host's cache may have written back a whole page, and so another
  // host's bytes as they were before. Calls `attend` now and then.
  void check_kept(const std::function<void()>& attend) const;

 private:
  Files& files_;
  const Path path_;
  const std::span<const FileRun> runs_;
  const std::unique_ptr<OutputFile> file_;
  std::size_t run_ = 0;
  std::uint64_t done_ = 0;  // of that run
  Checksum sum_;
};

}  // namespace shardkeep
