#include "state/index.h"

#include <array>
#include <set>

#include "base/error.h"

namespace shardkeep {
namespace {

constexpr std::array<std::string_view, 3> kKindNames{"other", "model", "optimizer"};

template <typename T>
std::set<std::string> names_of(const std::vector<T>& entries) {
  std::set<std::string> names;
  for (const T& entry : entries) names.insert(entry.name);
  return names;
}

template <typename T>
void erase_named(std::vector<T>& entries, const std::set<std::string>& names) {
  std::erase_if(entries, [&](const T& entry) { return names.contains(entry.name); });
}

// Tensors and aliases share one set of names; values have their own.
void erase_what_is_in(Index& index, const Index& other) {
  std::set<std::string> tensors = names_of(other.tensors);
  tensors.merge(names_of(other.aliases));
  erase_named(index.tensors, tensors);
  erase_named(index.aliases, tensors);
  erase_named(index.values, names_of(other.values));
}

}  // namespace

Json parse_value(const Value& value) {
  try {
    return parse_json(value.json, SK_ERROR_CALL, kMaxValueDepth);
  } catch (const Error& error) {
    throw error.within(value.name);
  }
}

void Index::add(const Object& object) {
  for (const Tensor& tensor : object.tensors) tensors.push_back(tensor.info);
  aliases.insert(aliases.end(), object.aliases.begin(), object.aliases.end());
  values.insert(values.end(), object.values.begin(), object.values.end());
}

void Index::merge(const Index& other, bool replace) {
  Index added = other;
  replace ? erase_what_is_in(*this, added) : erase_what_is_in(added, *this);
  tensors.insert(tensors.end(), added.tensors.begin(), added.tensors.end());
  aliases.insert(aliases.end(), added.aliases.begin(), added.aliases.end());
  values.insert(values.end(), added.values.begin(), added.values.end());
}

TensorsByName::TensorsByName(const Index& index, std::uint32_t code) {
  const auto add = [&](const std::string& name, const TensorInfo* info) {
    if (!tensors_.emplace(name, info).second) throw Error(code, "two tensors are {}", name);
  };
  for (const TensorInfo& info : index.tensors) add(info.name, &info);
  for (const Alias& alias : index.aliases) {
    const TensorInfo* target = find(alias.target);
    if (target == nullptr || target->name != alias.target) {
      throw Error(code, "{} is tied to {}, which is no stored tensor", alias.name, alias.target);
    }
    add(alias.name, target);
  }
}

const TensorInfo* TensorsByName::find(const std::string& name) const {
  const auto found = tensors_.find(name);
  return found != tensors_.end() ? found->second : nullptr;
}

void to_json(Json& json, const ObjectInfo& info) {
  json = {{"name", info.name},
          {"kind", kKindNames.at(info.kind)},
          {"distributed_type", info.distributed_type},
          {"strategy", info.strategy}};
  if (info.kind == SK_KIND_OPTIMIZER) json["steps"] = info.steps;
  if (info.per_rank) json["per_rank"] = true;
  if (info.bound_to_layout) json["bound_to_layout"] = true;
  if (info.without_frozen) json["without_frozen"] = true;
}

void from_json(const Json& json, ObjectInfo& info) {
  info.name = json.at("name");
  const auto* kind =
      std::find(kKindNames.begin(), kKindNames.end(), json.at("kind").get<std::string>());
  if (kind == kKindNames.end())
    throw Error(SK_ERROR_DAMAGED, "'{}' is of no known kind", info.name);
  info.kind = static_cast<std::uint32_t>(kind - kKindNames.begin());
  info.distributed_type = json.at("distributed_type");
  info.strategy = json.at("strategy");
  info.steps = json.contains("steps") ? to_count(json.at("steps"), "an optimizer's steps") : 0;
  info.per_rank = json.value("per_rank", false);
  info.bound_to_layout = json.value("bound_to_layout", false);
  info.without_frozen = json.value("without_frozen", false);
}

void to_json(Json& json, const Index& index) {
  Json tensors = Json::array();
  for (const TensorInfo& info : index.tensors) {
    tensors.push_back({{"name", info.name}, {"dtype", info.dtype.name}, {"shape", info.shape}});
  }
  Json aliases = Json::array();
  for (const Alias& alias : index.aliases) {
    aliases.push_back({{"name", alias.name}, {"target", alias.target}});
  }
  Json values = Json::array();
  for (const Value& value : index.values) {
    values.push_back({{"name", value.name}, {"value", parse_value(value)}});
  }
  json["tensors"] = std::move(tensors);
  json["aliases"] = std::move(aliases);
  json["values"] = std::move(values);
}

void from_json(const Json& json, Index& index) {
  for (const Json& tensor : json.at("tensors")) {
    const std::string name = tensor.at("name");
    index.tensors.push_back(make_tensor_info(name, tensor.at("dtype").get<std::string>(),
                                             to_shape(tensor.at("shape"), name), SK_ERROR_DAMAGED));
  }
  for (const Json& alias : json.at("aliases")) {
    index.aliases.push_back({alias.at("name"), alias.at("target")});
  }
  for (const Json& value : json.at("values")) {
    index.values.push_back({value.at("name"), value.at("value").dump()});
  }
}

}  // namespace shardkeep
