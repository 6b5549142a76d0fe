// A copy of what one rank of a sharded job would save: its masters, and its strategy's own state.
#pragma once

#include <vector>

#include "cli/conformance/holding.h"
#include "cli/conformance/sharded_job.h"

namespace shardkeep::conformance {

// By part. Lent memory gives floats, whatever its dtype.
std::vector<Bytes> read_own_state(const ShardedRank& self);

struct HeldState {
  HeldState() = default;
  HeldState(const ShardedRank& self, const ToyModel& toy);

  // Into a rank with the same layout.
  void put_back(const ShardedRank& self);

  Holding model;
  Holding own;
};

}  // namespace shardkeep::conformance
