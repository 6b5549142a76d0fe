#include "readiness/arrival.h"

#include "gate/gate.h"
#include "gate/timeline.h"

namespace shardkeep {

ArrivalDecision judge_arrivals(const Spec& spec, const std::vector<Arrival>& arrivals) {
  RankSet callers;
  std::vector<int> others;
  std::vector<std::vector<Counts>> places;
  for (int rank = 0; rank < std::ssize(arrivals); ++rank) {
    arrivals[rank].has_called ? callers.add(rank) : others.push_back(rank);
    places.push_back(arrivals[rank].earlier_places);
    places.back().push_back(arrivals[rank].counts);
  }
  const Counts floor = find_common_floor(std::move(places));
  if (callers.empty()) throw Error(SK_ERROR_RANKS, "the calling rank gave up; see its log");
  if (spec.kind == RequestKind::kLoad && !others.empty()) {
    throw Error(SK_ERROR_RANKS, "{} called load, but {} went on without it. Call load on all ranks",
                list_ranks(callers.list()), list_ranks(others));
  }
  if (spec.is_in_turn() && !others.empty()) {
    throw Error(SK_ERROR_RANKS,
                "{} came to the automatic save, but {} went on without it. Call mark() at the same "
                "line on all ranks, or on none",
                list_ranks(callers.list()), list_ranks(others));
  }
  Counts unheld = floor;
  std::erase_if(unheld, [](const auto& group) { return Gate::always_holds(group.first); });
  std::erase_if(others, [&](int rank) { return !goes_beyond(arrivals[rank].by_trainer, unheld); });
  if (spec.lacks_gate && !others.empty()) throw refuse_lone_call(others);
  return {callers, floor};
}

}  // namespace shardkeep
