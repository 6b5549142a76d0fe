// What ranks and the coordinator say to each other to find out whether the weights that an
// optimizer steps are the same on all ranks.
#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "base/fields.h"
#include "base/text.h"

namespace shardkeep {

struct TrackedOptimizers {
  Names names;
  SHARDKEEP_FIELDS(names)
};

// From a rank that is about to step.
struct Replicas {
  std::string optimizer;
  std::int64_t number = 0;  // the same on the ranks that are to be compared
  // Its whole weights in a few runs: the first key of each, and a digest of names, shapes and
  // samples.
  std::vector<std::pair<std::string, std::uint64_t>> runs;
  SHARDKEEP_FIELDS(optimizer, number, runs)
};

struct ReplicaVerdict {
  std::string optimizer;
  std::int64_t number = 0;
  std::string difference;    // empty if none has shown
  std::vector<int> lacking;  // the ranks that do not track the optimizer
  SHARDKEEP_FIELDS(optimizer, number, difference, lacking)
};

}  // namespace shardkeep
