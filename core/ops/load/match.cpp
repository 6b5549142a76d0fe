#include "ops/load/match.h"

#include <algorithm>
#include <set>
#include <unordered_set>

#include "base/error.h"
#include "export/export_plan.h"
#include "ops/plans/roles.h"
#include "state/own_replicas.h"

namespace shardkeep {
namespace {

using Keys = std::unordered_set<std::string_view>;

// Of an index or an object, from which they are borrowed.
template <typename Tables>
Keys keys_in(const Tables& tables, const std::string& object) {
  Keys keys(tables.tensors.size() + tables.values.size());
  const auto add = [&](const std::string& name) {
    if (object_of(name) == object) keys.insert(key_of(name));
  };
  for (const auto& tensor : tables.tensors) {
    if constexpr (std::is_same_v<Tables, Index>) {
      add(tensor.name);
    } else {
      add(tensor.info.name);
    }
  }
  for (const Alias& alias : tables.aliases) add(alias.name);
  for (const Value& value : tables.values) add(value.name);
  return keys;
}

// Sorted.
Names difference(const Keys& from, const Keys& less) {
  Names names;
  for (const std::string_view key : from) {
    if (!less.contains(key)) names.emplace_back(key);
  }
  std::ranges::sort(names);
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
  const std::string_view model = model_of_strategy_state(object);
  const std::string advice =
      model.empty()
          ? "Build it as the saving job did, or leave it out with keeper.load(only=[...])"
          : fmt::format(
                "Give the strategy the options and the trainable weights that it had "
                "in the saving job, or start its state anew with keeper.load(only=[\"{}\"])",
                model);
  throw Error(SK_ERROR_MISMATCH, "{} does not match {}. {}. {}", show_object(object),
              checkpoint.path().string(), fmt::join(problems, ". "), advice);
}

}  // namespace

Names check_match(const TensorSource& checkpoint, const Object& destination) {
  const Keys here = keys_in(destination, destination.name);
  const Keys there = keys_in(checkpoint.index(), destination.name);
  Names missing = difference(here, there);
  for (const Tensor& tensor : destination.tensors) {
    const std::string_view key = key_of(tensor.info.name);
    if (checkpoint.find(tensor.info.name) == nullptr && there.contains(key))
      missing.emplace_back(key);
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
  // The ranks of a pipeline's stage all report the same.
  const std::set<UnheldKeys> distinct(by_rank.begin(), by_rank.end());
  for (const UnheldKeys& objects : distinct) {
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
  const Object whole = destination.only({SK_SPREAD_REPLICATED, SK_SPREAD_LOCAL, SK_SPREAD_PRIVATE});
  const Keys here = keys_in(whole, destination.name);
  Names lacking = unheld;
  std::erase_if(lacking, [&](const std::string& key) { return !here.contains(key); });
  if (!lacking.empty()) refuse(checkpoint, destination.name, {}, lacking, {});
}

bool has_layout_of(const TensorSource& checkpoint, const Object& object) {
  const std::string name = layout_value_name(object.name);
  const std::string layout = Json(object.layout).dump();
  return std::ranges::any_of(checkpoint.index().values, [&](const Value& value) {
    return value.name == name && value.json == layout;
  });
}

void check_layout(const TensorSource& checkpoint, const ObjectInfo& saved, int saved_by, int ranks,
                  const Object& destination) {
  if (!saved.bound_to_layout) return;
  if (ranks == saved_by && has_layout_of(checkpoint, destination)) return;
  throw Error(SK_ERROR_MISMATCH,
              "'{}' has sharded state that is not elementwise, so it was kept per rank and loads "
              "only on the layout that saved it ({} ranks, {}). Resume on that layout, or leave "
              "'{}' out with load(only=[...])",
              destination.name, saved_by, saved.distributed_type, destination.name);
}

}  // namespace shardkeep
