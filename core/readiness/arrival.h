// The first round of every request, which ends when all ranks have passed the save point.
#pragma once

#include <vector>

#include "base/rank_set.h"
#include "protocol/spec.h"

namespace shardkeep {

struct Arrival {
  bool has_called = false;
  // Since the baseline. Any rank that enters a collective beyond these is past the save point too.
  Counts counts;
  std::vector<Counts> earlier_places;  // as for find_common_floor
  Counts by_trainer;                   // of its trainer's thread, if the request lacks the gate
  SHARDKEEP_FIELDS(has_called, counts, earlier_places, by_trainer)
};

struct ArrivalDecision {
  RankSet callers;
  Counts floor;  // the collectives since the baseline that every rank has entered
  SHARDKEEP_FIELDS(callers, floor)
};

// On rank 0. Throws if the request needs callers that it lacks.
ArrivalDecision judge_arrivals(const Spec& spec, const std::vector<Arrival>& arrivals);

}  // namespace shardkeep
