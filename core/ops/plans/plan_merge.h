// Merging all ranks' plans, and checking that their pieces cover every tensor once.
//
// Most ranks have the same tensors, and most tensors are cut as others are. So each rank reports a
// digest of its tensors, and only one box for each group of them that it cuts alike. Rank 0 then
// asks one rank for what each digest stands for, and checks one tensor of each kind.
#pragma once

#include <map>
#include <string>
#include <unordered_map>
#include <vector>

#include "base/rank_set.h"
#include "format/tilings.h"
#include "ops/plans/plans.h"
#include "state/index.h"

namespace shardkeep {

struct PlanOutline {
  std::uint64_t index_digest = 0;
  std::uint64_t groups_digest = 0;  // and of the index
  Names cuts;                       // for each group, this rank's pieces as they go on the wire
  SHARDKEEP_FIELDS(index_digest, groups_digest, cuts)
};

// The lowest rank with each digest.
struct Informants {
  RankSet of_index;
  RankSet of_groups;
  SHARDKEEP_FIELDS(of_index, of_groups)
};

struct PlanDetails {
  std::vector<std::pair<std::string, Index>> objects;  // with their strategies
  std::vector<std::vector<std::uint32_t>> groups;      // positions among all their tensors
  SHARDKEEP_FIELDS(objects, groups)
};

// Borrows the plan.
class OwnPlan {
 public:
  // `parts` has the data file of each of its pieces, in their order, if there are files.
  explicit OwnPlan(const std::vector<PlannedObject>& plan,
                   const std::vector<std::string_view>& parts = {});

  const PlanOutline& outline() const { return outline_; }
  PlanDetails details(const Informants& informants, int rank) const;

 private:
  const std::vector<PlannedObject>& plan_;
  PlanOutline outline_;
  std::vector<std::vector<std::uint32_t>> groups_;
};

struct MergedPlans {
  Index index;  // whose values are compact
  std::vector<Tiling> tilings;
  // By name: a value's position in the index, and the rank that it is taken from.
  std::unordered_map<std::string, std::pair<std::size_t, int>> value_sources;
};

Informants choose_informants(const std::vector<PlanOutline>& outlines);

// Throws unless the ranks agree on each tensor's dtype and shape, and their pieces cover it once.
MergedPlans merge_plans(const std::vector<PlanOutline>& outlines, std::vector<PlanDetails> details);

}  // namespace shardkeep
