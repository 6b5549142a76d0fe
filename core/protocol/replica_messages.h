// What ranks and the coordinator say to each other to find out whether the weights that an
// optimizer steps are the same on all ranks.
#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "base/text.h"
#include "protocol/message.h"

namespace shardkeep {

struct TrackedOptimizers {
  static constexpr MessageType kType = MessageType::kTrackedOptimizers;
  Names names;
};

// From a rank that is about to step.
struct Replicas {
  static constexpr MessageType kType = MessageType::kReplicas;
  std::string optimizer;
  std::int64_t number = 0;  // of comparisons that the rank has had for this optimizer
  // Its whole weights in a few runs: the first key of each, and a digest of names, shapes and
  // samples.
  std::vector<std::pair<std::string, std::uint64_t>> runs;
};

struct ReplicaVerdict {
  static constexpr MessageType kType = MessageType::kReplicaVerdict;
  std::string optimizer;
  std::int64_t number = 0;
  std::string difference;    // empty if none has shown
  std::vector<int> lacking;  // the ranks that do not track the optimizer
};

// These throw on fields that are malformed.
void to_json(Json& json, const TrackedOptimizers& message);
void from_json(const Json& json, TrackedOptimizers& message);
void to_json(Json& json, const Replicas& message);
void from_json(const Json& json, Replicas& message);
void to_json(Json& json, const ReplicaVerdict& message);
void from_json(const Json& json, ReplicaVerdict& message);

}  // namespace shardkeep
