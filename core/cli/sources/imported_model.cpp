#include "cli/sources/imported_model.h"

#include <algorithm>
#include <set>

#include "base/checksum.h"
#include "cli/terminal/progress.h"
#include "format/data_files.h"
#include "system/memory.h"

namespace shardkeep {
namespace {

constexpr std::uint64_t kMaxConfigBytes = 64 << 20;
constexpr std::string_view kDdpPrefix = "module.";

std::string without_wrappers(const std::string& key) {
  std::string dotted = '.' + key;
  for (const std::string_view wrapper :
       {"._orig_mod.", "._checkpoint_wrapped_module.", "._fsdp_wrapped_module."}) {
    for (auto at = dotted.find(wrapper); at != dotted.npos; at = dotted.find(wrapper, at)) {
      dotted.replace(at, wrapper.size(), ".");
    }
  }
  return dotted.substr(1);
}

std::map<std::string, std::string> find_bare_keys(const Pretrained& set) {
  std::map<std::string, std::string> bare;
  const auto add = [&](const auto& entry) {
    const std::string key(key_of(entry.name));
    bare[key] = without_wrappers(key);
  };
  std::ranges::for_each(set.index().tensors, add);
  std::ranges::for_each(set.index().aliases, add);
  const bool is_under_ddp = std::all_of(
      bare.begin(), bare.end(), [](const auto& one) { return one.second.starts_with(kDdpPrefix); });
  std::set<std::string_view> taken;
  for (auto& [key, own] : bare) {
    if (is_under_ddp) own.erase(0, kDdpPrefix.size());
    if (own.empty() || own.find('\0') != std::string::npos) {
      throw Error(SK_ERROR_DAMAGED, "{} has a key that is empty or has a NUL", set.path().string());
    }
    if (taken.insert(own).second) continue;
    throw Error(SK_ERROR_DAMAGED, "{} has {} twice, once under a wrapper's name",
                set.path().string(), own);
  }
  return bare;
}

// Whether some layer has LoRA's weights but not its own.
bool lacks_peft_base(const std::map<std::string, std::string>& bare_keys) {
  std::set<std::string> adapted;
  std::set<std::string> based;
  for (const auto& [given, key] : bare_keys) {
    if (!key.starts_with("base_model.")) continue;
    if (const auto at = key.find(".lora_"); at != key.npos) adapted.insert(key.substr(0, at));
    if (const auto at = key.find(".base_layer."); at != key.npos) based.insert(key.substr(0, at));
  }
  return !std::includes(based.begin(), based.end(), adapted.begin(), adapted.end());
}

}  // namespace

ImportedModel::ImportedModel(const WeightSet& set, std::string object, const Json& sources)
    : set_(set), object_(std::move(object)), weights_(set, object_, metered_files()) {
  if (!sources.is_null()) weights_.convert(sources);
  bare_keys_ = find_bare_keys(weights_);
  for (const auto& [name, kept] : weights_.index().aliases)
    folder_.ties[bare_key(name)] = bare_key(kept);
  // A file of another name may have nothing to do with its neighbours.
  for (const std::string_view stem : kWeightStems) {
    if (stem == kLoraStem || !set.path.filename().string().starts_with(fmt::format("{}.", stem)))
      continue;
    folder_.stem = stem;
    read_configs();
  }
  is_adapter_ = folder_.stem == kAdapterStem || lacks_peft_base(bare_keys_);
}

void ImportedModel::read_configs() {
  for (const std::string_view name : kConfigNames) {
    const Path path = set_.path.parent_path() / name;
    if ((name == kAdapterConfig) != (folder_.stem == kAdapterStem)) continue;
    if (!metered_files().status(path)) continue;
    std::string& text = folder_.configs[std::string(name)];
    text = read_whole_file(metered_files(), path, kMaxConfigBytes);
    try {
      std::ignore = Json(text).dump();
    } catch (const Json::exception&) {
      throw Error(SK_ERROR_DAMAGED, "{} is not UTF-8", path.string());
    }
  }
}

void ImportedModel::write(const FileSet& staging, Manifest& manifest) {
  Index& index = manifest.index;
  std::vector<std::vector<TensorInfo>> parts;
  std::uint64_t bytes = kTargetFileBytes;
  for (const TensorInfo& tensor : weights_.index().tensors) {
    const std::string name = name_of(bare_key(tensor.name));
    index.tensors.push_back({name, tensor.dtype, tensor.shape});
    if (name.ends_with("_extra_state"))
      index.values.push_back({name, Json{{"$tensor", name}}.dump()});
    if (bytes >= kTargetFileBytes) {
      parts.emplace_back();
      bytes = 0;
    }
    parts.back().push_back(tensor);
    bytes += tensor.bytes();
  }
  for (const auto& [key, kept] : folder_.ties)
    index.aliases.push_back({name_of(key), name_of(kept)});

  const Progress progress("importing", set_.tensor_bytes());
  DataOutput output(metered_files(), 0, staging);
  for (std::size_t i = 0; i < parts.size(); ++i) {
    write_file(output, fmt::format("data{}", i), std::move(parts[i]));
  }
  manifest.files = output.finish();
  add_notes(index);
}

void ImportedModel::write_file(DataOutput& output, const std::string& part,
                               std::vector<TensorInfo> tensors) {
  std::ranges::stable_sort(tensors, std::greater(),
                           [](const TensorInfo& one) { return one.dtype.bytes; });
  Header header;
  for (const TensorInfo& tensor : tensors) {
    header.pieces.push_back(
        {name_of(bare_key(tensor.name)), tensor.dtype, Box::whole(tensor.shape)});
  }
  add_sharding_info(header);

  const std::string start = encode_header(header);
  const StoredPiece& last = header.pieces.back();
  output.begin(part, false, last.offset + last.bytes());
  output.append(std::as_bytes(std::span(start)));
  std::vector<std::byte> run(kBlockBytes);
  for (const TensorInfo& tensor : tensors) {
    const std::int64_t width = tensor.dtype.bytes;
    Checksum of_tensor;
    for (std::int64_t done = 0; done < tensor.bytes(); done += std::ssize(run)) {
      const std::int64_t bytes = std::min(std::ssize(run), tensor.bytes() - done);
      for (const View& part :
           packed_views(run.data(), Box::whole(tensor.shape), done / width, bytes / width, width)) {
        weights_.read(tensor, part);
      }
      output.append(std::span(run).first(bytes));
      of_tensor.add(run.data(), bytes);
    }
    keys_by_content_[{tensor.dtype.name, tensor.shape, of_tensor.value()}].push_back(
        bare_key(tensor.name));
  }
  output.end();
}

void ImportedModel::add_notes(Index& index) const {
  Json notes = Json::object();
  if (is_adapter_) notes["adapter"] = true;
  for (const auto& [content, keys] : keys_by_content_) {
    if (keys.size() > 1) notes["equal"].push_back(keys);
  }
  if (!notes.empty()) index.values.push_back({name_of("@imported"), notes.dump()});
  if (!folder_.configs.empty() || folder_.stem != kModelStem) {
    index.values.push_back(describe_export(object_, folder_));
  }
}

}  // namespace shardkeep
