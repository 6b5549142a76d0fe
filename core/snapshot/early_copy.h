// Copying a rank's share of replicated tensors while it hashes them, and they are in the cache.
//
// Callers hash first, since only those that agree share the writing. What a rank's share will be is
// not known by then, so it goes by its last save. The writer copies whatever that has got wrong.
#pragma once

#include <map>
#include <span>
#include <vector>

#include "format/data_files.h"
#include "snapshot/pool.h"

namespace shardkeep {

// Where the large runs of memory lay that went into each file. They are only compared, never read.
class CopyPattern {
 public:
  CopyPattern() = default;
  explicit CopyPattern(const std::vector<DataFile>& files);

 private:
  friend class EarlyCopy;
  struct Run {
    std::string part;
    std::uint64_t offset = 0;
    std::uint64_t bytes = 0;
    std::uint64_t done = 0;  // from its start
  };

  std::map<std::string, std::uint64_t> bytes_of_files_;
  std::map<const std::byte*, Run> runs_;
};

// For one thread.
class EarlyCopy {
 public:
  EarlyCopy() = default;
  // It does nothing unless the pool has room for all of those files.
  EarlyCopy(CopyPattern pattern, Pool& pool);

  // Copies the parts of this memory that the pattern has.
  void offer(std::span<const std::byte> memory);

  // Once the files are known: gives back the blocks that are for none of them.
  void keep_for(const std::vector<DataFile>& files);
  // The block of that file which begins there. Null if it has none.
  Pool::Block take_block(const std::string& part, std::uint64_t offset);
  // Whether that block has this memory at that place in the file.
  bool has(const std::string& part, std::uint64_t offset, std::span<const std::byte> memory) const;

 private:
  CopyPattern pattern_;
  std::map<std::string, std::vector<Pool::Block>> blocks_;
};

}  // namespace shardkeep
