// Spares a save the sending and checking of plans that are those of the last one.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "ops/plans/plan_merge.h"

namespace shardkeep {

// Of all in a plan that decides the files' headers and the manifest's tables, but not its values.
std::uint64_t digest(const std::vector<PlannedObject>& plan);

// A rank's plan is the one that this request agreed on.
struct CachedPlan {
  std::uint64_t request = 0;
  std::map<std::string, std::string> changed_values;  // as JSON, by name
  SHARDKEEP_FIELDS(request, changed_values)
};

// For the one save that runs at a time. A plan is known by the request that last agreed on it, so a
// save that failed on only some ranks leaves nothing that the next would trust.
class PlanCache {
 public:
  std::optional<CachedPlan> report(const std::vector<PlannedObject>& plan,
                                   std::uint64_t digest) const;
  // Only a rank that `gives_values` reports those that change.
  void agree(std::uint64_t request, const std::vector<PlannedObject>& plan, std::uint64_t digest,
             bool gives_values);
  bool gives_values() const { return !values_.empty(); }

  // On rank 0. False unless every rank reports the cached plan.
  bool update(const std::vector<std::optional<CachedPlan>>& reports);
  void replace(MergedPlans merged);
  const MergedPlans& merged() const { return merged_; }

 private:
  std::uint64_t request_ = 0;
  std::uint64_t digest_ = 0;
  std::vector<std::string> values_;  // this rank's, in its plan's order
  MergedPlans merged_;
};

}  // namespace shardkeep
