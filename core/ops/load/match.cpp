#include "ops/load/match.h"

#include <algorithm>
#include <set>

#include "base/error.h"
#include "export/export_plan.h"
#include "ops/plans/roles.h"

namespace shardkeep {
namespace {

std::set<std::string> names_in(const Index& index, const std::string& object) {
  std::set<std::string> names;
  const auto add = [&](const auto& entries) {
    for (const auto& entry : entries) {
      if (object_of(entry.name) == object) names.emplace(key_of(entry.name));
    }
  };
  add(index.tensors);
  add(index.aliases);
  add(index.values);
  return names;
}

Names difference(const std::set<std::string>& from, const std::set<std::string>& less) {
  Names names;
  std::set_difference(from.begin(), from.end(), less.begin(), less.end(),
                      std::back_inserter(names));
  return names;
}

Names find_misfits(const TensorSource& checkpoint, const Object& destination) {
  Names misfits;
  for (const Tensor& tensor : destination.tensors) {
    const TensorInfo& wanted = tensor.info;
    const TensorInfo* stored = checkpoint.find(wanted.name);
    if (stored == nullptr || (stored->shape == wanted.shape && stored->dtype == wanted.dtype)) {
      continue;
    }
    misfits.push_back(fmt::format("{} is {} {} there but {} {} here", key_of(wanted.name),
                                  stored->dtype.name, show_shape(stored->shape), wanted.dtype.name,
                                  show_shape(wanted.shape)));
  }
  for (const Alias& alias : destination.aliases) {
    const TensorInfo* stored = checkpoint.find(alias.name);
    const TensorInfo* target = checkpoint.find(alias.target);
    if (stored == nullptr || target == nullptr || stored == target) continue;
    misfits.push_back(fmt::format("{} is tied to {} here but not there", key_of(alias.name),
                                  key_of(alias.target)));
  }
  return misfits;
}

[[noreturn]] void refuse(const TensorSource& checkpoint, const std::string& object,
                         const Names& missing, const Names& unexpected, const Names& misfits) {
  Names problems;
  if (!missing.empty()) problems.push_back("Missing from the checkpoint: " + list_names(missing));
  if (!unexpected.empty()) problems.push_back("Only in the checkpoint: " + list_names(unexpected));
  if (!misfits.empty()) problems.push_back("Different: " + list_names(misfits));
  throw Error(SK_ERROR_MISMATCH,
              "{} does not match {}. {}. Build it as the saving job did, or leave it out with "
              "keeper.load(only=[...])",
              show_object(object), checkpoint.path().string(), fmt::join(problems, ". "));
}

}  // namespace

Names check_match(const TensorSource& checkpoint, const Object& destination) {
  Index wanted;
  wanted.add(destination);
  const std::set<std::string> here = names_in(wanted, destination.name);
  const std::set<std::string> there = names_in(checkpoint.index(), destination.name);
  Names missing = difference(here, there);
  for (const Tensor& tensor : destination.tensors) {
    const std::string key(key_of(tensor.info.name));
    if (there.contains(key) && checkpoint.find(tensor.info.name) == nullptr) missing.push_back(key);
  }
  Names unexpected = destination.kind == SK_KIND_MODEL ? difference(there, here) : Names();
  std::erase_if(unexpected, [&](const std::string& key) {
    const bool is_tensor = checkpoint.find(destination.name + '/' + key) != nullptr;
    return key.starts_with(is_tensor ? kExportKey : "@");
  });
  const Names misfits = find_misfits(checkpoint, destination);
  const bool may_have_other_holders = destination.has(SK_OBJECT_SHARDED);
  if (missing.empty() && misfits.empty() && (unexpected.empty() || may_have_other_holders)) {
    return unexpected;
  }
  refuse(checkpoint, destination.name, missing, unexpected, misfits);
}

UnheldKeys check_all_held(const TensorSource& checkpoint, const std::vector<UnheldKeys>& by_rank) {
  UnheldKeys by_none;
  UnheldKeys by_some;
  for (const UnheldKeys& objects : by_rank) {
    for (const auto& [object, keys] : objects) {
      Names& some = by_some[object];
      const Names more = difference({keys.begin(), keys.end()}, {some.begin(), some.end()});
      some.insert(some.end(), more.begin(), more.end());
      Names& left = by_none.try_emplace(object, keys).first->second;
      std::erase_if(left, [&keys = keys](const std::string& key) {
        return !std::binary_search(keys.begin(), keys.end(), key);
      });
    }
  }
  for (const auto& [object, keys] : by_none) {
    if (!keys.empty()) refuse(checkpoint, object, {}, keys, {});
  }
  return by_some;
}

void check_only_shards_unheld(const TensorSource& checkpoint, const Object& destination,
                              const Names& unheld) {
  if (unheld.empty() || destination.has(SK_OBJECT_SPLIT)) return;
  Index whole;
  whole.add(destination.only({SK_SPREAD_REPLICATED, SK_SPREAD_LOCAL, SK_SPREAD_PRIVATE}));
  const std::set<std::string> here = names_in(whole, destination.name);
  Names lacking = unheld;
  std::erase_if(lacking, [&](const std::string& key) { return !here.contains(key); });
  if (!lacking.empty()) refuse(checkpoint, destination.name, {}, lacking, {});
}

void check_layout(const TensorSource& checkpoint, const ObjectInfo& saved, int saved_by, int ranks,
                  const Object& destination) {
  if (!saved.bound_to_layout) return;
  const std::string name = layout_value_name(destination.name);
  const std::string layout = Json(destination.layout).dump();
  const std::vector<Value>& values = checkpoint.index().values;
  if (ranks == saved_by && std::any_of(values.begin(), values.end(), [&](const Value& value) {
        return value.name == name && value.json == layout;
      })) {
    return;
  }
  throw Error(SK_ERROR_MISMATCH,
              "'{}' has sharded state that is not elementwise, so it was kept per rank and loads "
              "only on the layout that saved it ({} ranks, {}). Resume on that layout, or leave "
              "'{}' out with load(only=[...])",
              destination.name, saved_by, saved.distributed_type, destination.name);
}

}  // namespace shardkeep
