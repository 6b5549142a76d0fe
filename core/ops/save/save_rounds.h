// What ranks report in the rounds of a save, and what rank 0 decides, in order.
#pragma once

#include <optional>

#include "format/manifest.h"
#include "ops/plans/plan_cache.h"
#include "ops/plans/roles.h"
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
  SHARDKEEP_FIELDS(objects, metrics, finds_replicas)
};

struct SaveSetup {
  Roles roles;
  Path target;
  FileSet staging;
  std::optional<FileSet> earlier;  // whose files may be linked
  bool finds_replicas = false;     // on some rank
  SHARDKEEP_FIELDS(roles, target, staging, earlier, finds_replicas)
};

// Unless all ranks have a cached plan, a round of PlanReports follows.
struct CopyReport {
  Changes changes;
  std::optional<CachedPlan> plan;
  SHARDKEEP_FIELDS(changes, plan)
};

using WrittenFiles = std::vector<FileRecord>;

struct CommitOutcome {
  std::uint64_t bytes = 0;
  std::optional<std::string> flaw;  // what failed after the commit point
  SHARDKEEP_FIELDS(bytes, flaw)
};

}  // namespace shardkeep
