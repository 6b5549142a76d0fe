#include <mutex>

#include "calls.h"
#include "tracked/tracked.h"

namespace shardkeep::detail {
namespace {

// NOLINTNEXTLINE(bugprone-exception-escape): only Json's destructor allocates
struct KeptFields {
  Json value;
  TensorMap tensors;
};

}  // namespace

Description TrackedFields::describe(const Query& query) const {
  Description description(query.name, SK_KIND_OTHER);
  if (!query.wants(SK_PART_REPLICATED)) return description;
  const auto sink = [&](const std::string& name, const at::Tensor& tensor) {
    description.add(name, {tensor, std::nullopt}, SK_SPREAD_REPLICATED);
  };
  description.add_value(query.name, encode_fields(fields_, query.name, sink), SK_SPREAD_REPLICATED);
  return description;
}

Restoration TrackedFields::prepare_load(const Offer& offer, const Objects& /*objects*/) {
  const Json& stored = offer.value(offer.name);
  for (const auto& [key, field] : fields_) {
    if (stored.contains(key)) continue;
    throw Error(c10::str("the checkpoint's '", offer.name, "' has no field ", key),
                SK_ERROR_MISMATCH);
  }
  Restoration restoration(offer);
  restoration.restore(fields_, stored, offer.name, offer);
  return restoration;
}

Description TrackedScheduler::describe(const Query& query) const {
  std::int64_t last_epoch = query.wants(SK_PART_REPLICATED) ? std::int64_t{step_count_} - 1 : 0;
  return TrackedFields({{"last_epoch", &last_epoch}}).describe(query);
}

Restoration TrackedScheduler::prepare_load(const Offer& offer, const Objects& objects) {
  const auto last_epoch = std::make_shared<std::int64_t>();
  Restoration restoration =
      TrackedFields({{"last_epoch", last_epoch.get()}}).prepare_load(offer, objects);
  restoration.then([this, last_epoch] { step_count_ = *last_epoch + 1; });
  return restoration;
}

std::any TrackedPerRank::keep(const std::string& name) {
  KeptFields kept;
  kept.value = encode_fields(fields_, name, [&](const std::string& key, const at::Tensor& tensor) {
    kept.tensors[key] = tensor.detach().clone();
  });
  return kept;
}

Description TrackedPerRank::describe(const Query& query) const {
  Description description(query.name, SK_KIND_OTHER);
  description.flags = SK_OBJECT_PER_RANK;
  if (!query.wants(SK_PART_MOVING)) return description;
  const auto& kept = std::any_cast<const KeptFields&>(query.kept);
  description.add_value(query.name, kept.value, SK_SPREAD_PRIVATE);
  for (const auto& [name, tensor] : kept.tensors) {
    description.add(name, {tensor, std::nullopt}, SK_SPREAD_PRIVATE);
  }
  return description;
}

std::any TrackedGenerators::keep(const std::string& name) {
  TensorMap states;
  Fields fields;
  for (auto& [key, generator] : generators_) {
    const std::lock_guard lock(generator.mutex());
    fields[key] = &(states[key] = generator.get_state());
  }
  return TrackedPerRank(fields).keep(name);
}

Restoration TrackedGenerators::prepare_load(const Offer& offer, const Objects& /*objects*/) {
  Restoration restoration(offer);
  // A rank that the saving job did not have keeps its own seed, not another's draws.
  if (static_cast<int>(offer.source_rank) != rank_) return restoration;
  for (auto& [key, generator] : generators_) {
    const auto state = std::make_shared<at::Tensor>();
    restoration.restore({{key, state.get()}}, offer.value(offer.name), offer.name, offer);
    restoration.then([state, generator = generator]() mutable {
      const std::lock_guard lock(generator.mutex());
      // A job on the CPU saves none for a GPU.
      if (state->defined()) generator.set_state(*state);
    });
  }
  return restoration;
}

}  // namespace shardkeep::detail
