// The two rounds in which rank 0 merges the ranks' plans.
#pragma once

#include "ops/plans/plan_merge.h"
#include "ops/rounds/rounds.h"

namespace shardkeep {

// All ranks. On rank 0, `judge` gets the merged plans. Returns its decision, and whether some
// values may be taken from this rank.
template <typename Judge>
auto decide_on_plans(Rounds& rounds, const OwnPlan& own, const Judge& judge) {
  std::vector<PlanOutline> outlines;
  const Informants informants = rounds.decide(own.outline(), [&](std::vector<PlanOutline> all) {
    return choose_informants(outlines = std::move(all));
  });
  return std::pair(rounds.decide(own.details(informants, rounds.rank()),
                                 [&](std::vector<PlanDetails> all) {
                                   return judge(merge_plans(outlines, std::move(all)));
                                 }),
                   informants.of_index.contains(rounds.rank()));
}

}  // namespace shardkeep
