#include "training/units.h"

#include <algorithm>
#include <map>
#include <set>
#include <tuple>

#include "base/error.h"
#include "base/given.h"
#include "base/text.h"
#include "state/state.h"

namespace shardkeep {
namespace {

// Large enough for a collective to reach its full speed, and small enough to overlap.
constexpr std::int64_t kDefaultUnitSize = 4'000'000;
// So that each parameter starts where vector instructions and GEMM kernels want it.
constexpr std::int64_t kAlignment = 16;

Shape shape_of(const sk_parameter& parameter) {
  if (parameter.shape == nullptr) return {parameter.elements};
  Shape shape(parameter.shape, parameter.shape + parameter.ndim);
  if (element_count(make_tensor_info(parameter.name, "U8", shape, SK_ERROR_CALL).shape) ==
      parameter.elements) {
    return shape;
  }
  throw Error(SK_ERROR_CALL, "{} has {} elements, which is not what its shape {} has",
              parameter.name, parameter.elements, show_shape(shape));
}

void check_model(const std::vector<sk_module>& modules, const std::vector<sk_parameter>& given) {
  if (given.empty() || modules.empty()) throw Error(SK_ERROR_CALL, "the model has no parameters");
  for (std::size_t i = 0; i < modules.size(); ++i) {
    if (modules[i].class_name != nullptr && (i == 0 || modules[i].parent < i)) continue;
    throw Error(SK_ERROR_CALL, "module {} has no class name, or comes before its parent", i);
  }
  for (std::size_t i = 0; i < given.size(); ++i) {
    const sk_parameter& one = given[i];
    if (one.name && one.dtype && one.elements >= 0 && one.module < modules.size()) continue;
    throw Error(SK_ERROR_CALL, "parameter {} lacks a name, a dtype, a size or a module", i);
  }
}

void refuse_shared_memory(const std::vector<sk_parameter>& parameters) {
  std::map<const void*, const char*> owners;
  for (const sk_parameter& one : parameters) {
    if (one.data == nullptr || owners.emplace(one.data, one.name).second) continue;
    throw Error(SK_ERROR_CALL,
                "{} and {} are two tensors on the same memory, which sharding would part; to tie "
                "them, register one tensor in both modules",
                owners.at(one.data), one.name);
  }
}

std::vector<bool> choose_by_class(const std::vector<sk_module>& modules, const Config& config) {
  const bool is_open = config.units.empty() && !config.unit_size;
  std::set<std::string> classes;
  std::vector<bool> chosen;
  for (const sk_module& module : modules) {
    const bool can_be = (module.flags & SK_MODULE_NO_FORWARD) == 0;
    const bool is_named =
        std::count(config.units.begin(), config.units.end(), module.class_name) > 0;
    if (can_be) classes.insert(module.class_name);
    chosen.push_back(is_open ? (module.flags & SK_MODULE_SUGGESTED) != 0 : can_be && is_named);
  }
  // With several models, each has only some of the classes.
  if (config.units.empty() || std::count(chosen.begin(), chosen.end(), true) > 0) return chosen;
  throw Error(SK_ERROR_CONFIG,
              "{}: strategy.units names {}, but the classes that can be units in this model are {}",
              config.source, list_names(config.units),
              list_names({classes.begin(), classes.end()}, classes.size()));
}

std::vector<bool> choose_modules(const sk_model& model, const std::vector<sk_module>& modules,
                                 const std::vector<sk_parameter>& parameters,
                                 const Config& config) {
  std::vector<bool> chosen;
  chosen.reserve(modules.size());
  for (const sk_module& module : modules) chosen.push_back((module.flags & SK_MODULE_CHOSEN) != 0);
  std::int64_t size = model.unit_size;
  if (size <= 0 && std::count(chosen.begin(), chosen.end(), true) == 0) {
    chosen = choose_by_class(modules, config);
    size = config.unit_size.value_or(config.units.empty() ? kDefaultUnitSize : 0);
  }
  std::vector<std::int64_t> held(modules.size());
  for (const sk_parameter& parameter : parameters) held[parameter.module] += parameter.elements;
  for (std::size_t i = modules.size() - 1; i > 0; --i) {
    const bool is_wanted = chosen[i] || (size > 0 && held[i] >= size);
    chosen[i] = is_wanted && held[i] > 0 && (modules[i].flags & SK_MODULE_NO_FORWARD) == 0;
    if (!chosen[i]) held[modules[i].parent] += held[i];
  }
  chosen[0] = true;
  return chosen;
}

Flat kind_of(const sk_parameter& parameter, const std::string& compute_dtype) {
  const std::string dtype = parameter.dtype;
  Flat flat{0, (parameter.flags & SK_PARAMETER_TRAINABLE) != 0, dtype, dtype};
  if (flat.trainable && (dtype == "F16" || dtype == "BF16")) flat.master_dtype = "F32";
  const bool converts = is_float(dtype) && (parameter.flags & SK_PARAMETER_KEEPS_DTYPE) == 0;
  if (converts && !compute_dtype.empty()) flat.compute_dtype = compute_dtype;
  return flat;
}

}  // namespace

bool is_float(std::string_view dtype) {
  return dtype == "F16" || dtype == "BF16" || dtype == "F32" || dtype == "F64";
}

Units choose_units(const sk_model& model, const Config& config) {
  const auto modules = read_given_array(model.modules, model.module_count);
  const auto parameters = read_given_array(model.parameters, model.parameter_count);
  check_model(modules, parameters);
  refuse_shared_memory(parameters);
  const std::string compute = model.compute_dtype ? model.compute_dtype : config.compute_dtype;
  if (!compute.empty() && !is_float(compute)) {
    throw Error(SK_ERROR_CALL, "{} is not a dtype to compute in", compute);
  }

  Units units;
  const std::vector<bool> chosen = choose_modules(model, modules, parameters, config);
  std::vector<std::size_t> block_of(modules.size());
  for (std::size_t i = 0; i < modules.size(); ++i) {
    const std::size_t outer = i == 0 ? 0 : block_of[modules[i].parent];
    block_of[i] = chosen[i] ? units.blocks.size() : outer;
    if (chosen[i]) units.blocks.push_back({.module = i});
    if (chosen[i]) units.blocks[outer].encloses = true;
  }

  std::map<std::tuple<std::size_t, bool, std::string, std::string>, Flat> flats;
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    Flat kind = kind_of(parameters[i], compute);
    kind.block = block_of[parameters[i].module];
    const auto key = std::tuple(kind.block, kind.trainable, kind.master_dtype, kind.compute_dtype);
    flats.try_emplace(key, kind).first->second.parameters.push_back(i);
  }
  units.parameters.resize(parameters.size());
  for (auto& [key, flat] : flats) {
    for (const std::size_t i : flat.parameters) {
      const std::int64_t elements = parameters[i].elements;
      // Padding between small ones would only leave ranks with nothing to hold.
      if (elements >= kAlignment * kAlignment) flat.elements += -flat.elements & (kAlignment - 1);
      units.parameters[i] = {parameters[i].name, units.flats.size(), flat.elements, elements,
                             shape_of(parameters[i])};
      flat.elements += elements;
    }
    units.blocks[flat.block].flats.push_back(units.flats.size());
    units.flats.push_back(std::move(flat));
  }
  return units;
}

}  // namespace shardkeep
