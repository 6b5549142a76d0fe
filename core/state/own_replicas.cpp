#include "state/own_replicas.h"

#include <algorithm>
#include <set>

#include "base/error.h"

namespace shardkeep {
namespace {

constexpr const char* kOwnReplica = "@replica";

// An own tensor is whole, so each box becomes one, named by its place.
void add_boxes(const Tensor& tensor, Object& own) {
  for (View view : tensor.views) {
    const std::string name =
        fmt::format("{}/{}@{}", kOwnReplica, tensor.info.name, fmt::join(view.box.offsets, ","));
    view.box = Box::whole(view.box.sizes);
    own.tensors.push_back({.info = {name, tensor.info.dtype, view.box.sizes},
                           .spread = SK_SPREAD_PRIVATE,
                           .views = {view}});
  }
}

}  // namespace

std::string_view model_of_strategy_state(std::string_view object) {
  const std::size_t colon = object.find(':');
  return object.starts_with("@strategy") && colon != object.npos ? object.substr(colon + 1) : "";
}

Object set_later_replicas_aside(Object& object) {
  Object own{.name = kOwnReplica};
  Index entries;
  std::set<std::string> moved;
  for (Tensor& tensor : object.tensors) {
    if (!tensor.replicas_differ) continue;
    tensor.replicas = 1;
    if (tensor.replica == 0 || !moved.insert(tensor.info.name).second) continue;
    if (!tensor.views.empty()) entries.tensors.push_back(tensor.info);
  }
  if (moved.empty()) return own;
  std::erase_if(object.tensors, [&](const Tensor& tensor) {
    if (!moved.contains(tensor.info.name)) return false;
    add_boxes(tensor, own);
    return true;
  });
  std::erase_if(object.aliases, [&](const Alias& alias) {
    if (!moved.contains(alias.target)) return false;
    entries.aliases.push_back(alias);
    return true;
  });
  entries.values = object.only({SK_SPREAD_SHARDED}).values;
  entries.compact_values();
  std::string text = "{";
  append_index(text, entries);
  own.values.push_back({fmt::format("{}/{}", kOwnReplica, object.name), text + "}"});
  return own;
}

Index find_own_replica(const Index& stored) {
  Index own;
  for (const Value& value : stored.values) {
    if (object_of(value.name) != kOwnReplica) continue;
    try {
      Index entries;
      JsonCursor json(value.json);
      json.object([&](std::string_view key) {
        if (!read_index_member(json, key, entries)) json.value();
      });
      own.merge(entries, true);
    } catch (const Json::exception& error) {
      throw Error(SK_ERROR_DAMAGED, "its {} is malformed ({})", value.name, error.what());
    }
  }
  return own;
}

Object redirect_to_own_replica(Object& destination, const Index& own) {
  std::set<std::string_view> names;
  for (const TensorInfo& info : own.tensors) names.insert(info.name);
  Object redirected{.name = kOwnReplica};
  std::erase_if(destination.tensors, [&](const Tensor& tensor) {
    if (!names.contains(tensor.info.name)) return false;
    add_boxes(tensor, redirected);
    return true;
  });
  return redirected;
}

}  // namespace shardkeep
