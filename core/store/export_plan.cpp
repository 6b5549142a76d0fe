#include "store/export_plan.h"

#include <algorithm>
#include <set>

#include "state/patterns.h"
#include "store/names.h"

namespace shardkeep {
namespace {

constexpr const char* kTakeKeys =
    "To export the tensors that it has as they are, choose the keys '*'";

struct WantedTensor {
  std::string key;
  std::string name;
  bool may_be_left_out = false;  // if another key has its tensor
};

std::string export_value_name(const std::string& object) {
  return fmt::format("{}/{}", object, kExportKey);
}

std::vector<WantedTensor> all_tensors_of(const Index& index, const std::string& object) {
  std::vector<WantedTensor> wanted;
  const auto add = [&](const std::string& name, bool is_alias) {
    if (object_of(name) == object) wanted.push_back({std::string(key_of(name)), name, is_alias});
  };
  for (const TensorInfo& info : index.tensors) add(info.name, false);
  for (const Alias& alias : index.aliases) add(alias.name, true);
  return wanted;
}

void fill_folder(ExportFolder& folder, std::vector<WantedTensor> wanted, const Index& index,
                 const std::string& object) {
  const TensorsByName stored(index, SK_ERROR_DAMAGED);
  std::stable_partition(wanted.begin(), wanted.end(),
                        [](const WantedTensor& one) { return !one.may_be_left_out; });
  Names missing;
  std::set<std::string_view> keys{"__metadata__"};
  std::map<const TensorInfo*, std::string_view> first_keys;
  for (const auto& [key, name, may_be_left_out] : wanted) {
    if (!keys.insert(key).second) {
      throw Error(SK_ERROR_MISMATCH, "{} cannot be exported, since its key is taken", name);
    }
    const TensorInfo* source = stored.find(name);
    if (source == nullptr) {
      missing.push_back(name);
    } else if (const auto [first, is_new] = first_keys.emplace(source, key);
               is_new || !may_be_left_out) {
      folder.tensors.push_back({{key, source->dtype, source->shape}, source->name});
    } else {
      folder.ties.emplace(key, first->second);
    }
  }
  if (!missing.empty()) {
    throw Error(SK_ERROR_MISMATCH, "an export of '{}' needs {}, which the save left out. {}",
                object, list_names(missing, 4), kTakeKeys);
  }
  if (wanted.empty()) throw Error(SK_ERROR_CALL, "'{}' has no tensors", object);
}

// These become paths, and nobody vouches for a manifest.
void check_file_names(const ExportFolder& folder) {
  const auto check = [](const std::string& name, bool is_possible) {
    if (is_possible) return;
    throw Error(SK_ERROR_MISMATCH, "an export can have no file or folder named '{:.200}'. {}", name,
                kTakeKeys);
  };
  check(folder.name, folder.name.empty() || (is_attachment_path(folder.name) &&
                                             folder.name.find('/') == std::string::npos));
  check(folder.stem, std::count(kWeightStems.begin(), kWeightStems.end(), folder.stem) > 0);
  for (const auto& [name, text] : folder.configs) {
    check(name, std::count(kConfigNames.begin(), kConfigNames.end(), name) > 0);
  }
}

ExportFolder read_folder(const Json& json, const Index& index, const std::string& object) {
  ExportFolder folder{json.value("name", ""), json.at("weights"), json.at("configs")};
  check_file_names(folder);
  std::vector<WantedTensor> wanted;
  if (json.contains("tensors")) {
    for (const Json& pair : json.at("tensors")) wanted.push_back({pair.at(0), pair.at(1)});
  } else {
    wanted = all_tensors_of(index, object);
  }
  const std::int64_t count = json.contains("count") ? to_count(json.at("count"), "count") : 0;
  if (std::ssize(wanted) < count) {
    throw Error(SK_ERROR_MISMATCH,
                "'{}' has {} tensors, but the save left {} of them out as frozen. {}", object,
                count, count - std::ssize(wanted), kTakeKeys);
  }
  const Names listed = json.value("tied", Names());
  const std::set<std::string_view> tied(listed.begin(), listed.end());
  for (WantedTensor& one : wanted) one.may_be_left_out = tied.contains(one.key);
  fill_folder(folder, std::move(wanted), index, object);
  return folder;
}

ExportPlan read_plan(const Json& json, const Index& index, const std::string& object) {
  if (json.contains("refusal")) {
    throw Error(SK_ERROR_MISMATCH, "'{}' cannot be exported: {}. {}", object,
                json.at("refusal").get<std::string>(), kTakeKeys);
  }
  ExportPlan plan;
  std::set<std::string> names;
  for (const Json& folder : json.at("folders")) {
    names.insert(plan.emplace_back(read_folder(folder, index, object)).name);
  }
  if (plan.empty() || !plan[0].name.empty() || names.size() < plan.size()) {
    throw Error(SK_ERROR_DAMAGED, "{} has impossible folders", export_value_name(object));
  }
  return plan;
}

}  // namespace

ExportPlan plan_plain_export(const Index& index, const std::string& object, const Names& patterns) {
  const KeyPatterns chosen(patterns);
  std::vector<WantedTensor> wanted = all_tensors_of(index, object);
  std::erase_if(wanted, [&](const WantedTensor& one) { return !chosen.match(one.name); });
  ExportPlan plan(1);
  fill_folder(plan[0], std::move(wanted), index, object);
  return plan;
}

ExportPlan plan_export(const Index& index, const std::string& object) {
  const std::string name = export_value_name(object);
  for (const Value& value : index.values) {
    try {
      if (value.name == name) return read_plan(parse_value(value), index, object);
    } catch (const Json::exception& error) {
      throw Error(SK_ERROR_DAMAGED, "{} is malformed ({})", name, error.what());
    }
  }
  return plan_plain_export(index, object, {});
}

Value describe_export(const std::string& object, const ExportFolder& folder) {
  Json json = {{"weights", folder.stem}, {"configs", folder.configs}};
  for (const auto& [key, kept] : folder.ties) json["tied"].push_back(key);
  return {export_value_name(object), Json{{"folders", Json::array({json})}}.dump()};
}

}  // namespace shardkeep
