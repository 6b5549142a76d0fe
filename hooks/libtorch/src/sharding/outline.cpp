#include "sharding/outline.h"

#include <c10/util/Type.h>

#include <algorithm>

#include "calls.h"
#include "sharding/sharded_model.h"
#include "shardkeep/abi.hpp"

namespace shardkeep::detail {
namespace {

// As Python would name it, so that one configuration serves both.
std::string short_name(const std::type_info& type) {
  std::string name = c10::demangle(type.name());
  name = name.substr(0, name.find('<'));
  name = name.substr(name.rfind(':') + 1);
  return name.ends_with("Impl") ? name.substr(0, name.size() - 4) : name;
}

}  // namespace

Outline::Outline(torch::nn::Module& root) { add(root, "", 0); }

void Outline::add(torch::nn::Module& module, const std::string& prefix, std::size_t parent) {
  const auto [known, is_new] = numbers_.emplace(&module, modules.size());
  const std::size_t number = known->second;
  auto* unit = dynamic_cast<UnitBase*>(&module);
  if (is_new) {
    modules.push_back({&module, unit, parent, short_name(unit ? *unit->type_ : typeid(module))});
  }
  // A module with several parents is used by all of them.
  const std::size_t holder = is_new ? number : parent;
  // Batch norm needs its weights in the dtype of its running statistics.
  const bool keeps_dtype = module.named_buffers(false).contains("running_mean");
  for (const auto& item : module.named_parameters(false)) {
    const auto [at, is_first] = numbers_.emplace(item->unsafeGetTensorImpl(), parameters.size());
    if (is_first) parameters.push_back({prefix + item.key(), item.value(), holder, keeps_dtype});
    widen(parameters[at->second].module, holder);
  }
  for (const auto& child : module.named_children()) {
    add(*child.value(), prefix + child.key() + ".", holder);
  }
}

// A module's number is above its parent's.
void Outline::widen(std::size_t& holder, std::size_t other) const {
  while (holder != other) {
    std::size_t& inner = holder > other ? holder : other;
    inner = modules[inner].parent;
  }
}

sk_model Outline::to_c(const ShardOptions& options) {
  for (const std::string& name : options.units) {
    const auto is_it = [&](const Module& one) { return one.unit && one.class_name == name; };
    if (std::any_of(modules.begin(), modules.end(), is_it)) continue;
    throw Error("units has '" + name + "', but the model has no shardkeep::Unit of that class");
  }
  c_modules_.clear();
  for (const Module& one : modules) {
    const bool is_chosen =
        one.unit && (one.unit->model_ ||
                     std::count(options.units.begin(), options.units.end(), one.class_name));
    const std::uint32_t flags = (is_chosen ? SK_MODULE_CHOSEN : 0) |
                                (one.unit ? SK_MODULE_SUGGESTED : SK_MODULE_NO_FORWARD);
    c_modules_.push_back({sizeof(sk_module), flags, one.class_name.c_str(), one.parent});
  }
  c_parameters_.clear();
  c_shapes_.clear();
  for (const auto& [name, tensor, module, keeps_dtype] : parameters) {
    const std::uint32_t flags = (tensor.requires_grad() ? SK_PARAMETER_TRAINABLE : 0) |
                                (keeps_dtype ? SK_PARAMETER_KEEPS_DTYPE : 0);
    const bool has_values = !tensor.is_meta() && tensor.numel() > 0;
    if (has_values) check_storable(name, tensor);
    const c10::DimVector& shape = c_shapes_.emplace_back(piece_of(tensor).shape());
    c_parameters_.push_back({sizeof(sk_parameter), flags, name.c_str(),
                             dtype_name(tensor.scalar_type(), name), c10::multiply_integers(shape),
                             module, has_values ? tensor.const_data_ptr() : nullptr, shape.data(),
                             static_cast<std::uint32_t>(shape.size())});
  }
  auto model = make_sized<sk_model>();
  model.flags = SK_MODEL_TRACKS_STRATEGY;
  model.modules = c_modules_.data();
  model.module_count = c_modules_.size();
  model.parameters = c_parameters_.data();
  model.parameter_count = c_parameters_.size();
  model.unit_size = options.unit_size;
  if (options.compute) model.compute_dtype = dtype_name(*options.compute, "compute");
  return model;
}

}  // namespace shardkeep::detail
