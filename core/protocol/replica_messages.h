// What ranks and the coordinator say to each other to find out whether a model has the same weights
// on all ranks.
#pragma once

#include <cstdint>
#include <map>
#include <set>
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

// From a rank that has tracked models which may be split: their sk_object.names_hash, or 0 for one
// that it knows to be.
struct TrackedModels {
  std::map<std::string, std::uint64_t> hashes;
  SHARDKEEP_FIELDS(hashes)
};

// To all ranks, whenever it changes.
struct SplitModels {
  std::set<std::string> names;
  std::int64_t tracks = 0;  // every rank has sent this many TrackedModels
  SHARDKEEP_FIELDS(names, tracks)
};

// From a rank that is about to step.
struct Replicas {
  std::string optimizer;
  std::int64_t number = 0;  // the same on the ranks that are to be compared
  // Its whole weights in a few runs: the first key of each, and a digest of names, shapes and
  // samples.
  std::vector<std::pair<std::string, std::uint64_t>> runs;
  // A digest for each part that some other ranks may hold too.
  std::map<std::string, std::uint64_t> parts;
  SHARDKEEP_FIELDS(optimizer, number, runs, parts)
};

struct ReplicaVerdict {
  std::string optimizer;
  std::int64_t number = 0;
  std::string difference;    // empty if none has shown
  std::vector<int> lacking;  // the ranks that do not track the optimizer
  std::string conflict;      // likewise, between the holders of a part
  SHARDKEEP_FIELDS(optimizer, number, difference, lacking, conflict)
};

}  // namespace shardkeep
