#include "export/export_plan.h"

#include <algorithm>
#include <set>

#include "format/names.h"
#include "state/patterns.h"

namespace shardkeep {
namespace {

constexpr const char* kTakeKeys =
    "To export the tensors that it has as they are, choose the keys '*'";

struct WantedTensor {
  std::string key;
  Json source;                   // a conversion
  bool may_be_left_out = false;  // if another key has its tensor
};

// Those whose keys start with the prefix, without it.
std::vector<WantedTensor> all_tensors_of(const Index& index, const std::string& object,
                                         const std::string& prefix = "") {
  std::vector<WantedTensor> wanted;
  const auto add = [&](const std::string& name, bool is_alias) {
    const std::string_view key = key_of(name);
    if (object_of(name) != object || !key.starts_with(prefix) || key.starts_with(kExportKey))
      return;
    wanted.push_back({std::string(key.substr(prefix.size())), name, is_alias});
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
  const auto find = [&](const std::string& name) {
    const TensorInfo* found = stored.find(name);
    if (found == nullptr && (missing.empty() || missing.back() != name)) missing.push_back(name);
    return found;
  };
  std::set<std::string_view> keys{"__metadata__"};
  std::map<std::string, std::string_view> first_keys;
  for (const auto& [key, given, may_be_left_out] : wanted) {
    if (!keys.insert(key).second) {
      throw Error(SK_ERROR_MISMATCH,
                  "{}/{} cannot be exported, since its key is taken; choose keys that leave it out",
                  object, key);
    }
    const std::optional<Conversion> source = read_conversion(given, find);
    if (!source) continue;
    if (source->is_stored()) {
      const auto [first, is_new] = first_keys.emplace(source->info.name, key);
      if (!is_new && may_be_left_out) {
        folder.ties.emplace(key, first->second);
        continue;
      }
    }
    folder.tensors.push_back({{key, source->info.dtype, source->info.shape}, *source});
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
    check(name,
          std::count(kConfigNames.begin(), kConfigNames.end(), name) > 0 || is_code_name(name));
  }
}

ExportFolder read_folder(const Json& json, const Index& index, const std::string& object) {
  ExportFolder folder{json.value("name", ""), json.at("weights"), json.at("configs")};
  folder.metadata = json.value("metadata", Metadata());
  check_file_names(folder);
  std::vector<WantedTensor> wanted;
  if (json.contains("tensors")) {
    for (const Json& pair : json.at("tensors")) wanted.push_back({pair.at(0), pair.at(1)});
  } else {
    wanted = all_tensors_of(index, object, json.value("prefix", ""));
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

ExportPlan plan_plain_submodule(const Index& index, const std::string& object,
                                const std::string& submodule) {
  std::vector<WantedTensor> wanted = all_tensors_of(index, object, submodule + '.');
  if (wanted.empty()) {
    std::set<std::string> children;
    for (const WantedTensor& one : all_tensors_of(index, object)) {
      if (const auto dot = one.key.find('.'); dot != std::string::npos) {
        children.insert(one.key.substr(0, dot));
      }
    }
    throw Error(SK_ERROR_CALL,
                "'{}' has no tensors in a submodule '{}'; choose among its own children: {}",
                object, submodule, list_names({children.begin(), children.end()}));
  }
  ExportPlan plan(1);
  fill_folder(plan[0], std::move(wanted), index, object);
  return plan;
}

}  // namespace

ExportPlan plan_plain_export(const Index& index, const std::string& object, const Names& patterns) {
  const KeyPatterns chosen(patterns);
  std::vector<WantedTensor> wanted = all_tensors_of(index, object);
  std::erase_if(wanted, [&](const WantedTensor& one) {
    return !chosen.match(one.source.get<std::string>());
  });
  ExportPlan plan(1);
  fill_folder(plan[0], std::move(wanted), index, object);
  return plan;
}

std::string export_value_name(const std::string& object) {
  return fmt::format("{}/{}", object, kExportKey);
}

ExportPlan plan_export(const Index& index, const std::string& object,
                       const std::string& submodule) {
  const std::string name = export_value_name(object);
  for (const Value& value : index.values) {
    if (value.name != name) continue;
    try {
      const Json layout = parse_value(value);
      if (submodule.empty() && (layout.contains("folders") || layout.contains("refusal"))) {
        return read_plan(layout, index, object);
      }
      if (layout.contains("submodules") && layout.at("submodules").contains(submodule)) {
        return read_plan(layout.at("submodules").at(submodule), index, object);
      }
    } catch (const Json::exception& error) {
      throw Error(SK_ERROR_DAMAGED, "{} is malformed ({})", name, error.what());
    }
  }
  return submodule.empty() ? plan_plain_export(index, object, {})
                           : plan_plain_submodule(index, object, submodule);
}

std::vector<Header> divide(const ExportFolder& folder, std::uint64_t max_file_bytes) {
  // Where safetensors' own save_model notes the keys that it leaves out.
  std::vector<Header> headers{{.metadata = folder.ties}};
  headers[0].metadata.insert(folder.metadata.begin(), folder.metadata.end());
  std::uint64_t bytes = 0;
  for (const auto& [info, source] : folder.tensors) {
    StoredPiece piece{info.name, info.dtype, Box::whole(info.shape)};
    if (bytes > 0 && bytes + piece.bytes() > max_file_bytes && !is_adapter_stem(folder.stem)) {
      headers.emplace_back();
      bytes = 0;
    }
    bytes += piece.bytes();
    headers.back().pieces.push_back(std::move(piece));
  }
  for (Header& header : headers) {
    std::ranges::stable_sort(header.pieces, std::greater(),
                             [](const auto& one) { return one.dtype.bytes; });
  }
  return headers;
}

std::string encode_index(const std::map<std::string, std::size_t>& file_of_key, const Names& files,
                         std::uint64_t tensor_bytes) {
  SortedJson index;
  for (const auto& [key, file] : file_of_key) index["weight_map"][key] = files[file];
  index["metadata"]["total_size"] = tensor_bytes;
  return index.dump(2) + "\n";
}

Value describe_export(const std::string& object, const ExportFolder& folder) {
  Json json = {{"weights", folder.stem}, {"configs", folder.configs}};
  for (const auto& [key, kept] : folder.ties) json["tied"].push_back(key);
  return {export_value_name(object), Json{{"folders", Json::array({json})}}.dump()};
}

}  // namespace shardkeep
