// What a checkpoint or a gather has, apart from the tensors' bytes.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "base/json.h"
#include "state/state.h"

namespace shardkeep {

// A value nests at most this deep, which leaves room for the manifest around it.
inline constexpr int kMaxValueDepth = 200;

// Throws if the value is no JSON, or too deep.
Json parse_value(const Value& value);

// The shape or offsets of the tensor `name`, as a file has them.
template <typename AnyJson>
Shape to_shape(const AnyJson& json, const std::string& name) {
  if (!json.is_array() || json.size() > kMaxDimensions) {
    throw Error(SK_ERROR_DAMAGED, "{:.200} has no list of up to {} dimensions", name,
                kMaxDimensions);
  }
  Shape shape;
  try {
    for (const AnyJson& size : json) shape.push_back(to_count(size, "a size or offset"));
  } catch (const Error& error) {
    throw error.within(name);
  }
  return shape;
}

struct ObjectInfo {
  std::string name;
  std::uint32_t kind = SK_KIND_OTHER;
  std::string distributed_type;
  std::string strategy;
  std::int64_t steps = 0;  // of an optimizer
  bool per_rank = false;
  bool bound_to_layout = false;
  bool without_frozen = false;
  SHARDKEEP_FIELDS(name, kind, distributed_type, strategy, steps, per_rank, bound_to_layout,
                   without_frozen)
};

struct Index {
  std::vector<TensorInfo> tensors;
  std::vector<Alias> aliases;
  std::vector<Value> values;

  void add(const Object& object);

  // Takes on what `other` has, in place of anything of the same name if `replace`.
  void merge(const Index& other, bool replace);
  SHARDKEEP_FIELDS(tensors, aliases, values)
};

// The tensors of an index under their names and their aliases. Borrows from it.
class TensorsByName {
 public:
  // Throws an Error with `code` on a name that is there twice, or an alias with no target.
  TensorsByName(const Index& index, std::uint32_t code);

  // Null if there is none.
  const TensorInfo* find(const std::string& name) const;

 private:
  std::map<std::string_view, const TensorInfo*> tensors_;
};

// These are the forms in docs/reference/format.md.
void to_json(Json& json, const ObjectInfo& info);
void from_json(const Json& json, ObjectInfo& info);
void to_json(Json& json, const Index& index);
void from_json(const Json& json, Index& index);

}  // namespace shardkeep
