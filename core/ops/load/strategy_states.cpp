#include "ops/load/strategy_states.h"

#include <algorithm>

#include "ops/load/match.h"
#include "state/own_replicas.h"

namespace shardkeep {
namespace {

bool has_model_of(const std::vector<ObjectInfo>& chosen, const std::string& state) {
  return std::ranges::count(chosen, model_of_strategy_state(state), &ObjectInfo::name) > 0;
}

}  // namespace

void add_strategy_states(std::vector<ObjectInfo>& chosen, const State& tracked,
                         const Manifest* saved) {
  for (const Object& object : tracked) {
    if (!has_model_of(chosen, object.name)) continue;
    const ObjectInfo* found = saved != nullptr ? saved->find_object(object.name) : nullptr;
    const bool fits = found != nullptr && found->distributed_type == object.distributed_type;
    chosen.push_back(fits ? *found : ObjectInfo{object.name});
  }
}

bool resumes_own_replicas(Rounds& rounds, const Checkpoint& checkpoint,
                          const std::vector<ObjectInfo>& chosen, const State& tracked,
                          bool resumes) {
  const std::string name = checkpoint.path().filename();
  const bool warns = resumes && rounds.rank() == 0;
  bool differ = false;
  bool fits = checkpoint.manifest().ranks == rounds.ranks();
  for (const ObjectInfo& saved : checkpoint.manifest().objects) {
    if (!has_model_of(chosen, saved.name)) continue;
    const auto offered = std::ranges::find(chosen, saved.name, &ObjectInfo::name);
    const bool is_read = offered != chosen.end() && !offered->distributed_type.empty();
    if (!is_read && warns) {
      rounds.trainer().log(
          SK_LOG_WARNING,
          fmt::format("{} has state of the strategy '{}' for '{}', which this job does not use. "
                      "For an exact resume, name that strategy",
                      name, saved.strategy, model_of_strategy_state(saved.name)));
    }
    if (!saved.replicas_differ) continue;
    differ = true;
    fits = fits && is_read &&
           has_layout_of(checkpoint, *std::ranges::find(tracked, saved.name, &Object::name));
  }
  if (!differ) return false;
  if (rounds.decide(fits, are_all_true)) return true;
  if (warns) {
    rounds.trainer().log(
        SK_LOG_WARNING,
        fmt::format("{} has replicas that trained apart, and this job's are laid out otherwise, so "
                    "all go on from the first one. For an exact resume, keep the world size and "
                    "the strategy's options",
                    name));
  }
  return false;
}

}  // namespace shardkeep
