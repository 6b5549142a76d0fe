// What a checkpoint or a gather has, apart from the tensors' bytes.
#pragma once

#include <cstdint>
#include <string>
#include <unordered_map>
#include <vector>

#include "base/json_cursor.h"
#include "state/state.h"

namespace shardkeep {

// A value nests at most this deep, which leaves room for the manifest around it.
inline constexpr int kMaxValueDepth = 200;

// Throws if the value is no JSON, or too deep.
Json parse_value(const Value& value);

// The shape or offsets of the tensor `name`, as a file has them.
Shape read_shape(JsonCursor& json, std::string_view name);
void append_shape(std::string& text, const Shape& shape);

struct ObjectInfo {
  std::string name;
  std::uint32_t kind = SK_KIND_OTHER;
  std::string distributed_type;
  std::string strategy;
  std::int64_t steps = 0;  // of an optimizer
  bool per_rank = false;
  bool bound_to_layout = false;
  bool without_frozen = false;
  bool replicas_differ = false;  // of a strategy's state: in it, or in its model
  SHARDKEEP_FIELDS(name, kind, distributed_type, strategy, steps, per_rank, bound_to_layout,
                   without_frozen, replicas_differ)
};

struct Index {
  std::vector<TensorInfo> tensors;
  std::vector<Alias> aliases;
  std::vector<Value> values;

  void add(const Object& object);
  // Checks each value, and gives it the text that a file has.
  void compact_values();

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
  const TensorInfo* find(std::string_view name) const;

 private:
  std::unordered_map<std::string_view, const TensorInfo*> tensors_;
};

// These are the forms in docs/reference/format.md.
void to_json(Json& json, const ObjectInfo& info);
void from_json(const Json& json, ObjectInfo& info);
// Its three members, for an index whose values are compact.
void append_index(std::string& text, const Index& index);
// Takes the value of one of those. False for any other key.
bool read_index_member(JsonCursor& json, std::string_view key, Index& index);

// A member with one row to a line, so that grep and diff are of use.
template <typename Rows, typename Append>
void append_table(std::string& text, std::string_view key, const Rows& rows, const Append& append) {
  append_quoted(text, key);
  text += ": [";
  const char* separator = "\n  ";
  for (const auto& row : rows) {
    text += std::exchange(separator, ",\n  ");
    append(row);
  }
  text += rows.empty() ? "]" : "\n]";
}

}  // namespace shardkeep
