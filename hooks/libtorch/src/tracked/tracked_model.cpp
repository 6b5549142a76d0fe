#include <algorithm>

#include "calls.h"
#include "sharding/declared.h"
#include "sharding/sharded_model.h"
#include "tracked/tracked.h"

namespace shardkeep::detail {
namespace {

struct KeptBuffer {
  std::string global_key;
  Piece copy;
};
using KeptBuffers = std::map<std::string, KeptBuffer>;  // by their own keys

bool is_frozen(const at::Tensor& parameter) {
  const std::shared_ptr<ShardedParameter> sharded = find_sharded(parameter);
  return !(sharded ? sharded->whole : parameter).requires_grad();
}

// Narrower floats are of no use without their scales.
bool is_castable(at::ScalarType dtype) {
  return at::isFloatingType(dtype) && at::elementSize(dtype) >= 2;
}

void note_type(Description& description, const std::vector<at::Tensor>& parameters) {
  const auto owners = owners_of(parameters);
  if (owners.empty()) description.flags |= SK_OBJECT_UNWRAPPED;
  if (!owners.empty()) description.distributed_type = (*owners.begin())->distributed_type();
}

// What `shardkeep import` could not settle without the live model.
Json import_notes(const Offer& offer) {
  const auto found = offer.values.find(offer.name + "/@imported");
  Json notes = found != offer.values.end() ? found->second : Json::object();
  if (notes.value("by_hooks", false)) {
    throw Error(c10::str("'", offer.name,
                         "' was imported without weights, which are only in the "
                         "files of a Python script's save hook"),
                SK_ERROR_MISMATCH);
  }
  return notes;
}

bool were_equal(const Json& notes, const std::string& key, const std::string& other) {
  const auto has_both = [&](const Json& group) {
    return std::count(group.begin(), group.end(), key) > 0 &&
           std::count(group.begin(), group.end(), other) > 0;
  };
  return notes.contains("equal") &&
         std::any_of(notes["equal"].begin(), notes["equal"].end(), has_both);
}

}  // namespace

// A peer's next forward moves the buffers. One under two keys gives one copy.
std::any TrackedModel::keep(const std::string& /*name*/) {
  std::map<const void*, at::Tensor> copies;
  KeptBuffers kept;
  for (const auto& buffer : module->named_buffers()) {
    at::Tensor& copy = copies[buffer->unsafeGetTensorImpl()];
    if (!copy.defined()) copy = buffer->detach().clone();
    kept[buffer.key()] = {global_key(*buffer, buffer.key()), {copy, declared_shard(*buffer)}};
  }
  return kept;
}

Description TrackedModel::describe(const Query& query) const {
  Description description(query.name, SK_KIND_MODEL);
  const auto parameters = module->named_parameters();
  note_type(description, parameters.values());
  const bool is_part = is_split(*module);
  if (is_part) description.set_split();
  for (const auto& [key, parameter] : parameters.pairs()) {
    const std::shared_ptr<ShardedParameter> placed = find_sharded(parameter);
    // No caller can stand in for any weight of a split model.
    const bool is_sharded = is_part || (placed && placed->master.shard);
    if (is_sharded) description.flags |= SK_OBJECT_SHARDED;
    if (is_sharded && query.wants(SK_PART_WATCH))
      description.watch(placed ? placed->master.local : parameter);
    if (!query.wants(is_sharded ? SK_PART_STEADY : SK_PART_REPLICATED)) continue;
    const std::string name = c10::str(query.name, "/", global_key(parameter, key));
    if (!description.is_first(name, parameter)) continue;
    description.add(name, piece_of(parameter), SK_SPREAD_REPLICATED, is_frozen(parameter));
  }
  if (query.wants(SK_PART_WATCH)) {
    for (const at::Tensor& buffer : module->buffers()) {
      if (buffer.is_cpu()) description.kept_bytes += buffer.numel() * buffer.element_size();
    }
  }
  if (query.wants(SK_PART_MOVING)) {
    for (const auto& [key, buffer] : std::any_cast<const KeptBuffers&>(query.kept)) {
      const std::string name = c10::str(query.name, "/", buffer.global_key);
      if (!description.is_first(name, buffer.copy.local)) continue;
      description.add(name, buffer.copy, SK_SPREAD_LOCAL);
    }
  }
  if (query.wants(SK_PART_REPLICATED)) {
    for (const auto& owner : owners_of(parameters.values())) {
      if (owner->is_accumulating()) description.flags |= SK_OBJECT_ACCUMULATING;
    }
  }
  return description;
}

Restoration TrackedModel::prepare_load(const Offer& offer, const Objects& /*objects*/) {
  Restoration restoration(offer);
  note_type(restoration.destination, module->parameters());
  if (is_split(*module)) restoration.destination.set_split();
  std::vector<std::string> cast;
  const Json notes = import_notes(offer);
  for (const auto& tensors : {module->named_parameters(), module->named_buffers()}) {
    // Other tools keep only one name of a tied weight, or a copy under each.
    std::map<const void*, std::string> stored_keys;
    for (const auto& [own_key, tensor] : tensors.pairs()) {
      const std::string key = global_key(tensor, own_key);
      if (offer.find(c10::str(offer.name, "/", key)) == nullptr) continue;
      stored_keys.emplace(tensor.unsafeGetTensorImpl(), key);
    }
    for (const auto& [own_key, tensor] : tensors.pairs()) {
      const std::string key = global_key(tensor, own_key);
      const std::string name = c10::str(offer.name, "/", key);
      const Stored* stored = offer.find(name);
      const bool was_left_out = (offer.flags & SK_OBJECT_WITHOUT_FROZEN) != 0 && is_frozen(tensor);
      const auto first = stored_keys.find(tensor.unsafeGetTensorImpl());
      if (stored == nullptr && (was_left_out || first != stored_keys.end())) continue;
      if (stored != nullptr && first->second != key && were_equal(notes, first->second, key)) {
        restoration.destination.add_value(name, nullptr, SK_SPREAD_REPLICATED);
        continue;
      }
      if (!restoration.destination.is_first(name, tensor)) continue;
      Piece piece = piece_of(tensor);
      const at::Tensor live = piece.local;
      if (stored != nullptr && stored->dtype != live.scalar_type() && is_castable(stored->dtype) &&
          is_castable(live.scalar_type())) {
        // Declared boxes may leave padding, which is not read.
        piece.local = piece.is_declared() ? live.to(stored->dtype)
                                          : live.new_empty(live.sizes(), stored->dtype);
        restoration.then([live, read = piece.local] { live.copy_(read); });
        cast.push_back(c10::str(key, " from ", stored->dtype, " to ", live.scalar_type()));
      }
      restoration.destination.add(name, piece, SK_SPREAD_REPLICATED);
    }
  }
  restoration.then([this, cast, name = offer.name] {
    for (const auto& owner : owners_of(module->parameters())) {
      owner->recover();
      owner->note_new_masters();
    }
    if (cast.empty()) return;
    warn(c10::str(cast.size(), " tensors of '", name,
                  "' were saved in another dtype and were cast, such as ", cast.front()));
  });
  return restoration;
}

}  // namespace shardkeep::detail
