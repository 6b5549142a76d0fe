// Finds the data files that have some part of a tensor, from a manifest's tilings alone.
#pragma once

#include <map>
#include <set>
#include <vector>

#include "format/manifest.h"

namespace shardkeep {

using FileRecords = std::set<const FileRecord*>;

// Borrows the manifest.
class FileIndex {
 public:
  explicit FileIndex(const Manifest& manifest);

  // Adds them to `files`, for one of the manifest's tensors. Throws an Error with SK_ERROR_DAMAGED
  // if one is not listed.
  void find(const TensorInfo& tensor, const Box& box, FileRecords& files) const;

 private:
  const Manifest& manifest_;
  std::vector<const Tiling*> tilings_;  // by tensor
  std::map<std::pair<int, std::string_view>, const FileRecord*> files_;
};

}  // namespace shardkeep
