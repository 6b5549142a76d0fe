#include "state/index.h"

#include <array>
#include <unordered_set>

#include "base/error.h"

namespace shardkeep {
namespace {

constexpr std::array<std::string_view, 3> kKindNames{"other", "model", "optimizer"};

using NameSet = std::unordered_set<std::string_view>;

template <typename... Tables>
NameSet names_in(const Tables&... tables) {
  NameSet names;
  (std::ranges::for_each(tables, [&](const auto& entry) { names.insert(entry.name); }), ...);
  return names;
}

template <typename Entry>
void erase_named(std::vector<Entry>& entries, const NameSet& names) {
  if (!names.empty())
    std::erase_if(entries, [&](const Entry& one) { return names.contains(one.name); });
}

template <typename Entry>
void add_named(std::vector<Entry>& entries, const std::vector<Entry>& more, const NameSet& names) {
  std::ranges::copy_if(more, std::back_inserter(entries),
                       [&](const Entry& one) { return names.contains(one.name); });
}

template <typename Entry>
void forget_names(NameSet& names, const std::vector<Entry>& entries) {
  for (std::size_t i = 0; i < entries.size() && !names.empty(); ++i) names.erase(entries[i].name);
}

TensorInfo read_tensor(JsonCursor& json) {
  std::optional<std::string_view> name;
  std::optional<std::string_view> dtype;
  std::optional<Shape> shape;
  json.object([&](std::string_view key) {
    if (key == "name") {
      name = json.string();
    } else if (key == "dtype") {
      dtype = json.string();
    } else if (key == "shape") {
      shape = read_shape(json, name.value_or("a tensor"));
    } else {
      json.value();
    }
  });
  return make_tensor_info(std::string(JsonCursor::required(name, "name")),
                          JsonCursor::required(dtype, "dtype"),
                          JsonCursor::required(std::move(shape), "shape"), SK_ERROR_DAMAGED);
}

Value read_value(JsonCursor& json) {
  std::optional<std::string_view> name;
  std::optional<std::string> value;
  json.object([&](std::string_view key) {
    if (key == "name") {
      name = json.string();
    } else if (const Json given = json.value(); key == "value") {
      value = given.dump();
    }
  });
  return {std::string(JsonCursor::required(name, "name")),
          JsonCursor::required(std::move(value), "value")};
}

}  // namespace

Json parse_value(const Value& value) {
  try {
    return parse_json(value.json, SK_ERROR_CALL, kMaxValueDepth);
  } catch (const Error& error) {
    throw error.within(value.name);
  }
}

Shape read_shape(JsonCursor& json, std::string_view name) {
  std::array<std::int64_t, kMaxDimensions> sizes;
  std::size_t count = 0;
  const auto refusal = [] {
    return Error(SK_ERROR_DAMAGED, "it has no list of up to {} dimensions", kMaxDimensions);
  };
  try {
    if (!json.is_at('[')) throw refusal();
    json.array([&] {
      if (count == sizes.size()) throw refusal();
      sizes[count++] = json.count("a size or offset");
    });
  } catch (const Error& error) {
    throw error.within(fmt::format("{:.200}", name));
  }
  return {sizes.begin(), sizes.begin() + count};
}

void append_shape(std::string& text, const Shape& shape) {
  text += '[';
  for (const std::int64_t size : shape) {
    if (text.back() != '[') text += ',';
    text += fmt::format_int(size).c_str();
  }
  text += ']';
}

void Index::add(const Object& object) {
  for (const Tensor& tensor : object.tensors) tensors.push_back(tensor.info);
  aliases.insert(aliases.end(), object.aliases.begin(), object.aliases.end());
  values.insert(values.end(), object.values.begin(), object.values.end());
}

void Index::compact_values() {
  for (Value& value : values) value.json = parse_value(value).dump();
}

// Tensors and aliases share one set of names; values have their own.
void Index::merge(const Index& other, bool replace) {
  NameSet new_tensors = names_in(other.tensors, other.aliases);
  NameSet new_values = names_in(other.values);
  if (replace) {
    erase_named(tensors, new_tensors);
    erase_named(aliases, new_tensors);
    erase_named(values, new_values);
  } else {
    forget_names(new_tensors, tensors);
    forget_names(new_tensors, aliases);
    forget_names(new_values, values);
  }
  add_named(tensors, other.tensors, new_tensors);
  add_named(aliases, other.aliases, new_tensors);
  add_named(values, other.values, new_values);
}

TensorsByName::TensorsByName(const Index& index, std::uint32_t code) {
  const auto add = [&](const std::string& name, const TensorInfo* info) {
    if (!tensors_.emplace(name, info).second) throw Error(code, "two tensors are {}", name);
  };
  tensors_.reserve(index.tensors.size() + index.aliases.size());
  for (const TensorInfo& info : index.tensors) add(info.name, &info);
  for (const Alias& alias : index.aliases) {
    const TensorInfo* target = find(alias.target);
    if (target == nullptr || target->name != alias.target) {
      throw Error(code, "{} is tied to {}, which is no stored tensor", alias.name, alias.target);
    }
    add(alias.name, target);
  }
}

const TensorInfo* TensorsByName::find(std::string_view name) const {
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
  if (info.replicas_differ) json["replicas_differ"] = true;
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
  info.replicas_differ = json.value("replicas_differ", false);
}

void append_index(std::string& text, const Index& index) {
  // Enough for most manifests, which may be too large to be moved as they grow.
  std::size_t bytes = 256 * index.tensors.size();
  for (const Value& value : index.values) bytes += 128 + value.json.size();
  text.reserve(text.size() + bytes);
  const auto begin_row = [&](const std::string& name, std::string_view next) {
    append_quoted(text += R"({"name":)", name);
    text += next;
  };
  append_table(text, "tensors", index.tensors, [&](const TensorInfo& info) {
    begin_row(info.name, R"(,"dtype":)");
    append_quoted(text, info.dtype.name);
    append_shape(text += R"(,"shape":)", info.shape);
    text += '}';
  });
  append_table(text += ",\n", "aliases", index.aliases, [&](const Alias& alias) {
    begin_row(alias.name, R"(,"target":)");
    append_quoted(text, alias.target);
    text += '}';
  });
  append_table(text += ",\n", "values", index.values, [&](const Value& value) {
    begin_row(value.name, R"(,"value":)");
    (text += value.json) += '}';
  });
}

bool read_index_member(JsonCursor& json, std::string_view key, Index& index) {
  if (key == "tensors") {
    json.array([&] { index.tensors.push_back(read_tensor(json)); });
  } else if (key == "aliases") {
    json.array([&] {
      const Json row = json.value();
      index.aliases.push_back({row.at("name"), row.at("target")});
    });
  } else if (key == "values") {
    json.array([&] { index.values.push_back(read_value(json)); });
  } else {
    return false;
  }
  return true;
}

}  // namespace shardkeep
