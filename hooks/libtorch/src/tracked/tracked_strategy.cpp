#include <set>

#include "calls.h"
#include "sharding/sharded_model.h"
#include "tracked/tracked.h"

namespace shardkeep::detail {

Description TrackedStrategy::describe(const Query& query) const {
  Description description(query.name, SK_KIND_OTHER);
  description.by_core = [owner = owner_, name = query.name, parts = query.parts](sk_state* state) {
    check(sk_sharding_describe_state(owner->handle(), name.c_str(), parts, state));
  };
  return description;
}

Restoration TrackedStrategy::prepare_load(const Offer& offer, const Objects& /*objects*/) {
  Restoration restoration(offer);
  restoration.destination.by_core = [owner = owner_, offered = offer.source](sk_state* state) {
    check(sk_sharding_prepare_state(owner->handle(), &offered, state));
  };
  restoration.then([owner = owner_] { check(sk_sharding_restore_state(owner->handle())); });
  return restoration;
}

Objects find_strategy_states(const Objects& objects) {
  Objects states;
  std::set<const ShardedModel*> seen;
  for (const auto& [name, object] : objects) {
    const auto* model = dynamic_cast<const TrackedModel*>(object.get());
    if (model == nullptr) continue;
    int count = 0;
    for (const at::Tensor& parameter : model->module->parameters()) {
      const std::shared_ptr<ShardedParameter> placed = find_sharded(parameter);
      if (!placed || sk_sharding_has_state(placed->owner.handle()) == 0) continue;
      if (!seen.insert(&placed->owner).second) continue;
      states[c10::str("@strategy", count > 0 ? std::to_string(count) : "", ":", name)] =
          std::make_shared<TrackedStrategy>(placed->owner.shared_from_this());
      ++count;
    }
  }
  return states;
}

}  // namespace shardkeep::detail
