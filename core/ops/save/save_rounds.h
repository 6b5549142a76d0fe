// What ranks report in the rounds of a save, and what rank 0 decides, in order.
#pragma once

#include <optional>

#include "format/manifest.h"
#include "ops/plans/plan_cache.h"
#include "ops/plans/roles.h"
#include "ops/save/orders.h"
#include "snapshot/writer.h"

namespace shardkeep {

// Only for a save with hooks.
struct DraftPaths {
  Path target;
  Path draft;
  SHARDKEEP_FIELDS(target, draft)
};

struct StateReport {
  std::vector<Summary> objects;
  Metrics metrics;
  bool finds_replicas = false;
  Samples equal_masters;
  SHARDKEEP_FIELDS(objects, metrics, finds_replicas, equal_masters)
};

// Where all ranks write their files.
struct Destination {
  Path target;
  FileSet staging;
  std::optional<FileSet> earlier;  // whose files may be linked
  SHARDKEEP_FIELDS(target, staging, earlier)
};

struct SaveSetup {
  Roles roles;
  Destination destination;
  bool finds_replicas = false;  // on some rank
  JointPlan joint;
  SHARDKEEP_FIELDS(roles, destination, finds_replicas, joint)
};

// Unless all ranks have a cached plan, the rounds that merge the plans follow.
struct CopyReport {
  Changes changes;
  std::optional<CachedPlan> plan;
  SHARDKEEP_FIELDS(changes, plan)
};

using WrittenFiles = std::vector<FileRecord>;
using FilesByWriter = std::map<int, WrittenFiles>;

struct CommitOutcome {
  std::uint64_t bytes = 0;
  std::optional<std::string> flaw;  // what failed after the commit point
  bool is_in_doubt = false;         // whether that point was passed
  SHARDKEEP_FIELDS(bytes, flaw, is_in_doubt)
};

}  // namespace shardkeep
