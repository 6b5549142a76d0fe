#include "tracked/tracked_optimizer.h"

#include <algorithm>
#include <set>

#include "calls.h"
#include "sharding/declared.h"
#include "sharding/sharded_model.h"
#include "tracked/split_groups.h"

namespace shardkeep::detail {
namespace {

const void* identity(const at::Tensor& tensor) { return tensor.unsafeGetTensorImpl(); }

// Of a parameter that is in no tracked model, and so is saved with its optimizer.
bool is_unnamed(const std::string& key) { return key.starts_with('#'); }

void note_sharding(Description& description, const std::vector<at::Tensor>& parameters) {
  for (const at::Tensor& parameter : parameters) {
    const std::shared_ptr<ShardedParameter> placed = find_sharded(parameter);
    if (!placed) continue;
    description.distributed_type = placed->owner.distributed_type();
    if (placed->master.shard) description.flags |= SK_OBJECT_SHARDED;
  }
}

// For an optimizer that does not work element by element. LBFGS takes all weights as one vector.
void refuse_unless_owned(const std::string& name, const std::string& kind,
                         const std::vector<at::Tensor>& parameters, bool is_part) {
  const bool has_slices = std::ranges::any_of(parameters, [](const at::Tensor& one) {
    const Piece piece = piece_of(one);
    return piece.shard && !piece.has_owners();
  });
  if (!is_part && !has_slices && kind != "LBFGS") return;
  throw Error("'" + name + "' is " + kind + ", which needs whole weights; use it " +
              (is_part           ? "without declare_shard()"
               : kind == "LBFGS" ? "with the strategy ddp"
                                 : "with the strategy ddp, or zero and split = \"parameters\""));
}

// Tells a rank's further parameters of one name from its first.
std::string suffix_of(std::map<std::string, int>& times, const std::string& name) {
  const int time = ++times[name];
  return time > 1 ? c10::str("@", time) : "";
}

// Those that this rank's other weights would have, in the models that have any with a key.
std::set<std::string> held_keys(const Objects& objects,
                                const std::map<const void*, std::string>& keys) {
  std::set<std::string> held;
  for (const auto& [name, object] : objects) {
    const auto* model = dynamic_cast<const TrackedModel*>(object.get());
    if (model == nullptr) continue;
    const auto has_key = [&](const at::Tensor& one) { return keys.contains(identity(one)); };
    if (std::ranges::none_of(model->module->parameters(), has_key)) continue;
    for (const auto& [own_key, parameter] : model->module->named_parameters().pairs()) {
      const std::string key = global_key(parameter, own_key);
      held.insert({key, c10::str(name, "/", key)});
    }
  }
  return held;
}

// DeepSpeed has an fp32 master beside each narrow weight. One that rounds to it replaces it.
void widen_from_master(Restoration& restoration, const Offer& offer, const std::string& name,
                       Piece piece) {
  const Stored* stored = offer.find(name);
  const at::Tensor weight = piece.local;
  if (stored == nullptr || stored->dtype != weight.scalar_type()) return;
  piece.local = weight.new_empty(weight.sizes());
  restoration.destination.add(name, piece, SK_SPREAD_REPLICATED);
  restoration.then([weight, master = piece.local] {
    const at::Tensor rounds_to_it =
        (master.to(at::kBFloat16) == weight) | (master.to(at::kHalf) == weight);
    weight.copy_(master.where(rounds_to_it, weight));
  });
}

}  // namespace

std::vector<at::Tensor> parameters_of(const torch::optim::Optimizer& optimizer) {
  std::vector<at::Tensor> parameters;
  std::set<const void*> seen;
  for (const auto& group : optimizer.param_groups()) {
    for (const at::Tensor& parameter : group.params()) {
      if (seen.insert(identity(parameter)).second) parameters.push_back(parameter);
    }
  }
  return parameters;
}

TrackedOptimizer::TrackedOptimizer(std::shared_ptr<torch::optim::Optimizer> optimizer,
                                   OptimizerFormat format)
    : optimizer(std::move(optimizer)), format_(std::move(format)) {
  note_used_gradients();
}

void TrackedOptimizer::note_used_gradients() {
  used_gradients_.clear();
  for (const at::Tensor& parameter : parameters_of(*optimizer)) {
    const at::Tensor& grad = parameter.mutable_grad();
    if (grad.defined()) used_gradients_[WeakTensor(grad.getIntrusivePtr())] = grad._version();
  }
}

bool TrackedOptimizer::has_unused_gradients() const {
  const std::vector<at::Tensor> parameters = parameters_of(*optimizer);
  return std::any_of(parameters.begin(), parameters.end(), [&](const at::Tensor& parameter) {
    const at::Tensor& grad = parameter.mutable_grad();
    if (!grad.defined()) return false;
    const auto used = used_gradients_.find(WeakTensor(grad.getIntrusivePtr()));
    if (used != used_gradients_.end() && used->second == grad._version()) return false;
    return (grad.is_sparse() ? grad._values() : grad).any().item<bool>();
  });
}

// As in Python: a key starts with its model's name if it takes several models to name them all.
TrackedOptimizer::Keys TrackedOptimizer::find_keys(const Objects& objects) const {
  Keys keys;
  const auto& groups = optimizer->param_groups();
  for (std::size_t group = 0; group < groups.size(); ++group) {
    for (std::size_t i = 0; i < groups[group].params().size(); ++i) {
      keys[identity(groups[group].params()[i])] = c10::str("#", group, ".", i);
    }
  }
  std::vector<std::pair<std::string, Keys>> found;
  Keys named;
  for (const auto& [name, object] : objects) {
    const auto* model = dynamic_cast<const TrackedModel*>(object.get());
    if (model == nullptr) continue;
    Keys own;
    for (const auto& [key, parameter] : model->module->named_parameters().pairs()) {
      if (keys.contains(identity(parameter)))
        own.emplace(identity(parameter), global_key(parameter, key));
    }
    const std::size_t before = named.size();
    named.insert(own.begin(), own.end());
    if (named.size() == before) continue;
    if (named.size() == own.size()) found.clear();
    found.emplace_back(name + "/", std::move(own));
  }
  for (auto model = found.rbegin(); model != found.rend(); ++model) {
    for (const auto& [tensor, key] : model->second) {
      keys[tensor] = found.size() > 1 ? model->first + key : key;
    }
  }
  return keys;
}

bool TrackedOptimizer::is_part_of_split(const Objects& objects) const {
  const std::vector<at::Tensor> parameters = parameters_of(*optimizer);
  const auto is_declared = [](const at::Tensor& one) { return declared_shard(one).has_value(); };
  return std::ranges::any_of(parameters, is_declared) ||
         std::ranges::any_of(objects, [&](const auto& object) {
           const auto* model = dynamic_cast<const TrackedModel*>(object.second.get());
           if (model == nullptr || !is_split(*model->module)) return false;
           std::set<const void*> own;
           for (const at::Tensor& one : parameters) own.insert(identity(one));
           const auto is_own = [&](const at::Tensor& one) { return own.contains(identity(one)); };
           // With no weights here, it may have some on other ranks.
           return own.empty() || std::ranges::any_of(model->module->parameters(), is_own);
         });
}

Fields TrackedOptimizer::state_of(const at::Tensor& parameter) const {
  const auto state = optimizer->state().find(parameter.unsafeGetTensorImpl());
  return state == optimizer->state().end() ? Fields() : format_.state(*state->second);
}

Json TrackedOptimizer::settings(const Keys& keys) const {
  const auto refuse = [](const std::string& name, const at::Tensor& /*tensor*/) {
    throw Error(name + " is a tensor, which an optimizer's option cannot be");
  };
  Json groups = Json::array();
  for (auto& group : optimizer->param_groups()) {
    Json& node =
        groups.emplace_back(encode_fields(format_.options(group.options()), format_.name, refuse));
    node["params"] = Json::array();
    for (const at::Tensor& one : group.params()) node["params"].push_back(keys.at(identity(one)));
  }
  return {{"class", format_.name}, {"param_groups", groups}};
}

Description TrackedOptimizer::describe(const Query& query) const {
  Description description(query.name, SK_KIND_OPTIMIZER);
  const std::vector<at::Tensor> parameters = parameters_of(*optimizer);
  note_sharding(description, parameters);
  const bool is_part = is_part_of_split(query.objects);
  if (is_part) description.set_split();
  if ((description.flags & SK_OBJECT_SHARDED) != 0 && !format_.is_elementwise) {
    refuse_unless_owned(query.name, format_.name, parameters, is_part);
  }
  const Keys keys =
      query.wants(SK_PART_STEADY | SK_PART_STEPPED) ? find_keys(query.objects) : Keys();
  std::map<std::string, int> times;
  for (const at::Tensor& parameter : parameters) {
    const std::shared_ptr<ShardedParameter> placed = find_sharded(parameter);
    const bool is_sharded = is_part || (placed && placed->master.shard);
    // Any weight of a split model may have replicas, which core finds and compares.
    const bool is_repeated = placed && placed->master.shard && placed->master.shard->replicas > 1 &&
                             !placed->master.shard->replicas_differ;
    if ((is_part || is_repeated || !is_sharded) && query.wants(SK_PART_STEPPED)) {
      description.add(c10::str(query.name, "/", keys.at(identity(parameter))), piece_of(parameter),
                      SK_SPREAD_REPLICATED);
    }
    if (is_sharded && query.wants(SK_PART_WATCH)) {
      for (const auto& [key, field] : state_of(parameter)) {
        const auto* tensor = std::get_if<at::Tensor*>(&field);
        if (tensor != nullptr && (*tensor)->defined()) description.watch(**tensor);
      }
    }
    if (!query.wants(SK_PART_STEADY) || !(is_sharded || query.wants(SK_PART_REPLICATED))) continue;
    const std::string& key = keys.at(identity(parameter));
    const std::string name = c10::str(query.name, "/", key);
    if (is_unnamed(key)) description.add(name, piece_of(parameter), SK_SPREAD_REPLICATED);
    if (placed && placed->master.is_elsewhere() && placed->whole.numel() > 0) continue;
    // Each declared part counts its own steps, since an expert may get no gradient.
    const std::string suffix = suffix_of(times, name);
    const std::uint32_t spread = !suffix.empty()             ? SK_SPREAD_PRIVATE
                                 : declared_shard(parameter) ? SK_SPREAD_LOCAL
                                 : is_sharded                ? SK_SPREAD_SHARDED
                                                             : SK_SPREAD_REPLICATED;
    description.add_value(name + suffix, describe_state(description, name, parameter), spread);
  }
  if (!query.wants(SK_PART_STEADY)) return description;
  if (is_part || query.wants(SK_PART_REPLICATED)) {
    const Json own = settings(keys);
    description.add_value(is_part ? name_of_part(query.name, own) : query.name, own,
                          SK_SPREAD_REPLICATED);
  }
  if (query.wants(SK_PART_REPLICATED) && has_unused_gradients()) {
    description.flags |= SK_OBJECT_ACCUMULATING;
  }
  return description;
}

Json TrackedOptimizer::describe_state(Description& description, const std::string& name,
                                      const at::Tensor& parameter) const {
  const Piece weight = piece_of(parameter);
  const auto sink = [&](const std::string& tensor_name, const at::Tensor& tensor) {
    if (weight.has_owners()) {
      Piece whole{tensor, weight.shard};
      whole.shard->shape = tensor.sizes().vec();
      return description.add(tensor_name, whole, SK_SPREAD_SHARDED);
    }
    if (weight.shard && tensor.sizes() != weight.local.sizes()) {
      throw Error(tensor_name + " does not have a number for each element of its weight's slice" +
                  (weight.is_declared() ? ", as declare_shard() needs"
                                        : "; make the optimizer after shard()"));
    }
    description.add(tensor_name, {tensor, weight.shard}, SK_SPREAD_REPLICATED);
  };
  auto node = encode_fields(state_of(parameter), name, sink).get<Json::object_t>();
  // Python leaves out the keys of what is not there yet.
  std::erase_if(node, [](const auto& item) { return item.second.is_null(); });
  return node;
}

Restoration TrackedOptimizer::prepare_load(const Offer& offer, const Objects& objects) {
  Restoration restoration(offer);
  const std::vector<at::Tensor> parameters = parameters_of(*optimizer);
  note_sharding(restoration.destination, parameters);
  const bool is_part = is_part_of_split(objects);
  if (is_part) restoration.destination.set_split();
  if ((offer.flags & SK_OBJECT_BOUND_TO_LAYOUT) != 0) return restoration;  // which core refuses
  const Keys keys = find_keys(objects);
  const std::set<std::string> held = is_part ? held_keys(objects, keys) : std::set<std::string>();
  restore_settings(restoration, offer, keys,
                   fitted_settings(offer, settings(keys), is_part ? &held : nullptr));
  std::map<std::string, int> times;
  for (const at::Tensor& parameter : parameters) {
    const std::string& key = keys.at(identity(parameter));
    const std::string name = c10::str(offer.name, "/", key);
    if (is_unnamed(key)) restoration.destination.add(name, piece_of(parameter), 0);
    widen_from_master(restoration, offer, name + "/@master", piece_of(parameter));
    restore_state(restoration, offer, name, suffix_of(times, name), parameter);
  }
  restoration.then([parameters] {
    for (const auto& owner : owners_of(parameters)) owner->note_new_masters();
  });
  return restoration;
}

void TrackedOptimizer::restore_settings(Restoration& restoration, const Offer& offer,
                                        const Keys& keys, const Json& stored) {
  const Json& groups = stored.at("param_groups");
  auto& live = optimizer->param_groups();
  if (groups.size() != live.size()) {
    throw Error(
        c10::str("'", offer.name, "' has ", live.size(), " parameter groups and the checkpoint ",
                 groups.size(), "; group the weights as the saving job did"),
        SK_ERROR_MISMATCH);
  }
  for (std::size_t i = 0; i < live.size(); ++i) {
    auto there = groups[i].at("params").get<std::set<std::string>>();
    std::set<std::string> here;
    for (const at::Tensor& parameter : live[i].params()) {
      const std::string& key = keys.at(identity(parameter));
      // Some engines drop frozen parameters.
      if (parameter.requires_grad() || there.contains(key)) here.insert(key);
    }
    std::vector<std::string> odd;
    std::set_symmetric_difference(here.begin(), here.end(), there.begin(), there.end(),
                                  std::back_inserter(odd));
    if (!odd.empty()) {
      throw Error(c10::str("group ", i, " of '", offer.name, "' does not match the checkpoint: ",
                           odd.size(), " parameters are in only one of them, such as ", odd[0],
                           ". Group the weights as the saving job did"),
                  SK_ERROR_MISMATCH);
    }
    // Python has options that change the update and that libtorch lacks.
    const bool decays_apart = groups[i].value("decoupled_weight_decay", false);
    const std::string kind = groups[i].value("maximize", false) ? "one that maximizes"
                             : decays_apart                     ? "AdamW"
                                                                : stored.value("class", "");
    if (kind != format_.name) {
      warn(
          c10::str("'", offer.name, "' was saved as ", kind, " and is loaded into ", format_.name));
    }
    restoration.restore(format_.options(live[i].options()), groups[i], offer.name, offer);
  }
}

void TrackedOptimizer::restore_state(Restoration& restoration, const Offer& offer,
                                     const std::string& name, const std::string& suffix,
                                     const at::Tensor& parameter) {
  void* const key = parameter.unsafeGetTensorImpl();
  const std::string own = offer.values.contains(name + suffix) ? name + suffix : name;
  const Json stored = offer.values.contains(own) ? offer.value(own) : Json::object();
  const Piece weight = piece_of(parameter);
  if (weight.is_elsewhere() ||
      std::all_of(stored.begin(), stored.end(), [](const Json& one) { return one.is_null(); })) {
    return restoration.then([this, key] { optimizer->state().erase(key); });
  }
  const auto state =
      std::make_shared<std::unique_ptr<torch::optim::OptimizerParamState>>(format_.make_state());
  const Fields fields = format_.state(**state);
  const Fields old = state_of(parameter);
  std::vector<at::Tensor*> tensors;
  for (const auto& [field_name, field] : fields) {
    const auto* tensor = std::get_if<at::Tensor*>(&field);
    if (tensor == nullptr || !stored.contains(field_name)) continue;
    tensors.push_back(*tensor);
    // The old memory is reused, or a load would need as much again.
    if (!old.empty()) **tensor = *std::get<at::Tensor*>(old.at(field_name));
  }
  if (tensors.empty()) {
    throw Error(name + " is the state of another kind of optimizer than " + format_.name +
                    "; leave the optimizer out of the load",
                SK_ERROR_MISMATCH);
  }
  const auto slice = [&](const Stored& whole, const at::Tensor& live) {
    const Stored part{whole.dtype, weight.local.sizes().vec()};
    if (part.fits(live)) return Piece{live, weight.shard};
    Piece fresh{part.allocate(weight.local), weight.shard};
    if (fresh.is_declared()) fresh.local.zero_();  // its boxes may leave padding
    return fresh;
  };
  const bool is_sliced = weight.shard && !weight.has_owners();
  restoration.restore(fields, stored, name, offer, is_sliced ? slice : Restoration::Placer());
  restoration.then([this, key, state, tensors, like = weight.local] {
    for (at::Tensor* tensor : tensors) {
      if (tensor->defined() && tensor->is_floating_point()) *tensor = tensor->to(like);
    }
    optimizer->state()[key] = std::move(*state);
  });
}

}  // namespace shardkeep::detail
