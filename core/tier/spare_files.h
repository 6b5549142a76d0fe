// Lets a rank's next local copy take over the data files of one that is no longer needed. In
// memory, to free a file's pages and get new ones takes three times as long as to write over them.
#pragma once

#include "io/forwarding.h"

namespace shardkeep {

// It keeps at most one spare for each of the rank's files, and none once it is destroyed.
class SpareFiles final : public ForwardingFiles {
 public:
  SpareFiles(const Path& folder, int rank);
  ~SpareFiles() override;
  SpareFiles(const SpareFiles&) = delete;
  SpareFiles& operator=(const SpareFiles&) = delete;

  // Takes this rank's data files out of the directory. Returns whether those of other ranks remain.
  bool take_from(const Path& directory);
  std::unique_ptr<OutputFile> create(const Path& path) override;

 private:
  const Path folder_;
  const int rank_;
};

}  // namespace shardkeep
