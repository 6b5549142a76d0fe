#include "pretrained/weight_set.h"

#include <algorithm>
#include <set>

#include "base/json.h"
#include "export/export_names.h"
#include "format/file_check.h"
#include "format/names.h"

namespace shardkeep {
namespace {

constexpr std::uint64_t kMaxIndexBytes = 100'000'000;  // as for a header
constexpr std::string_view kLfsPointerStart = "version https://git-lfs";

struct WeightIndex {
  std::map<std::string, std::string> file_of_key;
  std::optional<std::uint64_t> total_size;
};

WeightIndex read_weight_index(Files& files, const Path& path) {
  const SortedJson json =
      parse_sorted_json(read_whole_file(files, path, kMaxIndexBytes), SK_ERROR_DAMAGED);
  if (!json.contains("weight_map") || !json["weight_map"].is_object()) {
    throw Error(SK_ERROR_DAMAGED, "it has no weight_map");
  }
  WeightIndex index;
  for (const auto& item : json["weight_map"].items()) {
    if (!item.value().is_string() || !is_attachment_path(item.value().get<std::string>())) {
      throw Error(SK_ERROR_DAMAGED, "it puts {} in {:.200}, which is no file of its folder",
                  item.key(), item.value().dump());
    }
    index.file_of_key[item.key()] = item.value();
  }
  if (json.contains("metadata") && json["metadata"].contains("total_size") &&
      json["metadata"]["total_size"].is_number_unsigned()) {
    index.total_size = json["metadata"]["total_size"].get<std::uint64_t>();
  }
  return index;
}

bool is_lfs_pointer(InputFile& file) {
  std::string start(std::min<std::uint64_t>(file.size(), kLfsPointerStart.size()), '\0');
  file.read(0, start.data(), start.size());
  return start == kLfsPointerStart;
}

// As Shardkeep and DCP write for each rank.
bool has_pieces(const std::string& name, const Header& header) {
  const auto is_inner = [](const StoredPiece& piece) {
    return piece.box != Box::whole(piece.box.sizes);
  };
  return header.metadata.contains("DCP_SHARDING_INFO") &&
         (is_data_file_name(name) || name.starts_with("shard-") ||
          std::any_of(header.pieces.begin(), header.pieces.end(), is_inner));
}

}  // namespace

WeightSet::WeightSet(Files& from, Path file_or_index) : path(std::move(file_or_index)) {
  is_index_name(path.filename()) ? read_index(from) : read_file(from, path);
  std::set<std::string_view> keys;
  Names repeated;
  for (const Tensor& tensor : tensors) {
    if (!keys.insert(tensor.piece.name).second) repeated.push_back(tensor.piece.name);
  }
  if (!repeated.empty()) problems.push_back("more than one file has " + list_names(repeated, 4));
  if (problems.empty() && tensors.empty()) problems.emplace_back("it has no tensors");
  std::erase_if(ties, [&](const auto& tie) {
    return tie.first == "format" || keys.contains(tie.first) || !keys.contains(tie.second);
  });
}

void WeightSet::read_file(Files& from, const Path& file) {
  const std::string name = file.lexically_relative(path.parent_path());
  std::unique_ptr<InputFile> input;
  try {
    input = open_listed(from, path.parent_path(), name);
    Header header = read_header(*input);
    if (has_pieces(file.filename(), header)) {
      problems.push_back(name + " has one rank's pieces of a checkpoint, and not whole tensors");
    }
    for (StoredPiece& piece : header.pieces) tensors.push_back({files.size(), std::move(piece)});
    ties.merge(header.metadata);
    files.push_back(file);
  } catch (const Error& error) {
    if (error.code() != SK_ERROR_DAMAGED) throw;
    if (!input) {
      problems.emplace_back(error.what());
    } else if (is_lfs_pointer(*input)) {
      problems.push_back(name + " is only a pointer of Git LFS; fetch it with `git lfs pull`");
    } else {
      problems.push_back(fmt::format("{} is cut short or damaged: {}", name, error.what()));
    }
  }
}

void WeightSet::read_index(Files& from) {
  WeightIndex index;
  try {
    index = read_weight_index(from, path);
  } catch (const Error& error) {
    if (error.code() != SK_ERROR_DAMAGED) throw;
    return problems.push_back(fmt::format("the index is damaged: {}", error.what()));
  }
  std::map<std::string, std::set<std::string>> listed;
  for (const auto& [key, name] : index.file_of_key) listed[name].insert(key);
  for (auto& [name, keys] : listed) {
    const std::size_t first = tensors.size();
    const std::size_t files_before = files.size();
    read_file(from, path.parent_path() / name);
    if (files.size() == files_before) continue;
    Names unlisted;
    for (std::size_t i = first; i < tensors.size(); ++i) {
      if (keys.erase(tensors[i].piece.name) == 0) unlisted.push_back(tensors[i].piece.name);
    }
    if (!keys.empty()) {
      problems.push_back(fmt::format("the index puts {} in {}, which does not have that",
                                     list_names({keys.begin(), keys.end()}, 4), name));
    }
    if (!unlisted.empty()) {
      problems.push_back(fmt::format("{} has {}, which the index does not put there", name,
                                     list_names(unlisted, 4)));
    }
  }
  if (problems.empty() && index.total_size.value_or(tensor_bytes()) != tensor_bytes()) {
    warnings.push_back(fmt::format("the total_size in {} is {}, but its tensors have {} bytes",
                                   path.filename().string(), index.total_size.value_or(0),
                                   tensor_bytes()));
  }
}

void WeightSet::require_sound() const {
  if (problems.empty()) return;
  throw Error(SK_ERROR_DAMAGED, "{} cannot be read: {}", path.string(), list_names(problems, 4));
}

std::uint64_t WeightSet::tensor_bytes() const {
  std::uint64_t bytes = 0;
  for (const Tensor& tensor : tensors) bytes += tensor.piece.bytes();
  return bytes;
}

bool is_weight_set_name(const std::string& name) {
  return name.ends_with(kSafetensorsSuffix) || is_index_name(name);
}

WeightFolder::WeightFolder(Files& files, const Path& directory) {
  Names names = files.list(directory);
  // macOS leaves a "._" file beside each that it copies.
  std::erase_if(names, [](const auto& one) { return !is_weight_set_name(one) || one[0] == '.'; });
  std::set<std::string> listed;
  for (const std::string& name : names) {
    if (!is_index_name(name)) continue;
    has_index = true;
    sets.push_back(directory / name);
    try {
      for (const auto& [key, file] : read_weight_index(files, sets.back()).file_of_key)
        listed.insert(file);
    } catch (const Error&) {
      continue;  // reading the set says what is wrong
    }
  }
  for (const std::string& name : names) {
    if (is_index_name(name) || listed.contains(name)) continue;
    if (is_numbered_file_name(name)) {
      strays.push_back(name);
      continue;
    }
    sets.push_back(directory / name);
    if (std::binary_search(names.begin(), names.end(), name + ".index.json"))
      doubled.push_back(name);
  }
}

Path choose_weight_set(Files& files, const Path& path) {
  const std::optional<FileStatus> status = files.status(path);
  if (!status) throw Error(SK_ERROR_CALL, "{} does not exist", path.string());
  if (!status->is_directory) return path;
  const WeightFolder folder(files, path);
  Names all;
  Names standard;
  for (const Path& set : folder.sets) {
    const std::string& name = all.emplace_back(set.filename());
    for (const std::string_view stem : kWeightStems) {
      if (is_exported_name(name, stem)) standard.push_back(name);
    }
  }
  const Names& choices = standard.empty() ? all : standard;
  if (choices.size() == 1) return path / choices[0];
  if (!choices.empty()) {
    throw Error(SK_ERROR_CALL, "{} has {}; name the file that is meant", path.string(),
                list_names(choices));
  }
  if (!folder.strays.empty()) {
    throw Error(SK_ERROR_DAMAGED, "{} has {}, but no index of them", path.string(),
                list_names(folder.strays, 2));
  }
  throw Error(SK_ERROR_DAMAGED,
              "{} has no safetensors files itself; of a pipeline or a run, name one of its folders",
              path.string());
}

}  // namespace shardkeep
