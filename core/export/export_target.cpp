#include "export/export_target.h"

#include <algorithm>
#include <set>

#include "format/manifest.h"
#include "io/url.h"

namespace shardkeep {
namespace {

constexpr std::string_view kPipelineIndex = "model_index.json";

Names list_if_directory(Files& files, const Path& path) {
  const std::optional<FileStatus> status = files.status(path);
  return status && status->is_directory ? files.list(path) : Names();
}

bool is_replaced(const std::string& name, const ExportFolder& folder) {
  return is_exported_name(name, folder.stem) || folder.configs.contains(name);
}

bool is_rival(const std::string& name, const ExportFolder& folder) {
  // A pipeline's load_lora_weights() and a model's from_pretrained() pass over each other's files.
  if (folder.stem == kLoraStem || name.starts_with(kLoraStem)) return false;
  return !is_replaced(name, folder) &&
         (is_loadable_name(name) || name == kAdapterConfig || name == kPipelineIndex ||
          (name == kGenerationConfig && folder.configs.contains(kModelConfig)));
}

// Renames that can be taken back.
class Moves {
 public:
  Moves(FileSystem& files, Path aside) : files_(files), aside_(std::move(aside)) {
    files.create_directory(aside_);
  }

  void set_aside(const Path& path) {
    if (files_.status(path)) move(path, aside_ / path.filename());
  }

  void move(const Path& from, const Path& to) {
    files_.rename(from, to);
    done_.emplace_back(from, to);
  }

  // A rename is durable once the directory that it leads to is synced.
  void sync_aside() { files_.sync_directory(aside_); }

  // A rename that a later one rests on must not be the one that a crash loses.
  void take_back(Path changed) {
    for (; !done_.empty(); done_.pop_back()) {
      files_.sync_directory(changed);
      files_.rename(done_.back().second, done_.back().first);
      changed = done_.back().first.parent_path();
    }
  }

 private:
  FileSystem& files_;
  const Path aside_;
  std::vector<std::pair<Path, Path>> done_;
};

}  // namespace

Path place_of(const Path& directory, const ExportFolder& folder) {
  return folder.name.empty() ? directory : directory / folder.name;
}

std::optional<std::string> find_rival_files(Files& files, const Path& directory,
                                            const ExportPlan& plan) {
  for (const ExportFolder& folder : plan) {
    const Path place = place_of(directory, folder);
    Names rivals = list_if_directory(files, place);
    std::erase_if(rivals, [&](const std::string& name) { return !is_rival(name, folder); });
    if (rivals.empty()) continue;
    return fmt::format(
        "{} has {}, which from_pretrained() could load in place of this export or on top of it; "
        "remove that, or choose another directory",
        place.string(), list_names(rivals));
  }
  return std::nullopt;
}

void check_replaceable(Files& files, const Path& directory, const ExportFolder& folder) {
  const Path place = absolute_path(place_of(directory, folder));
  const Names there = list_if_directory(files, place);
  const auto is_code = [](const auto& file) { return is_code_name(file.first); };
  // A checkpoint's code must not replace or shadow the modules of a program.
  if (std::ranges::any_of(folder.configs, is_code) && std::ranges::any_of(there, is_code_name) &&
      std::ranges::count(there, kModelConfig) == 0) {
    throw Error(SK_ERROR_CALL,
                "the export has Python files, and {} has others that are of no model; choose "
                "another directory",
                place.string());
  }
  std::set<Path> replaced;
  for (const std::string& name : there) {
    if (!is_replaced(name, folder)) continue;
    const std::optional<FileStatus> status = files.status(*replaced.insert(place / name).first);
    if (status && status->is_directory) {
      throw Error(SK_ERROR_CALL,
                  "{} is a directory, which an export does not replace; remove it, or export to "
                  "another folder",
                  (place / name).string());
    }
  }
  for (Path above = place;
       !replaced.empty() && above.has_relative_path() && is_url(above) == is_url(place);
       above = above.parent_path()) {
    if (!files.status(above / kManifestName)) continue;
    const std::optional<Manifest> manifest = read_manifest_if_sound(files, above);
    if (!manifest) continue;
    for (const Attachment& file : manifest->attached) {
      if (!replaced.contains(above / file.path)) continue;
      throw Error(SK_ERROR_CALL,
                  "the export would replace {} of the checkpoint {}; choose another directory",
                  file.path, above.string());
    }
  }
}

StagedFolder::StagedFolder(FileSystem& files, const Path& directory, const ExportFolder& folder)
    : PendingFolder(folder), files_(files), staging_(files, place_of(directory, folder)) {}

std::unique_ptr<OutputFile> PendingFolder::add_weights(const std::vector<StoredPiece>& pieces,
                                                       std::size_t count) {
  for (const StoredPiece& piece : pieces) {
    file_of_key_[piece.name] = weights_.size();
    tensor_bytes_ += piece.bytes();
  }
  weights_.push_back(count == 1 ? single_file_name(stem_)
                                : numbered_file_name(stem_, weights_.size() + 1, count));
  return create(weights_.back());
}

std::vector<Path> StagedFolder::publish() {
  Names others;
  for (const auto& [name, text] : configs_) {
    write_whole_file(files_, staging_.path() / others.emplace_back(name), text);
  }
  std::string record = weights_.at(0);
  if (weights_.size() > 1) {
    record = index_file_name(stem_);
    write_whole_file(files_, staging_.path() / record, encode_index(weights_));
    others.insert(others.end(), weights_.begin(), weights_.end());
  }
  if (!staging_.publish_as_new(record)) {
    staging_.lock_target();
    replace_earlier(others, record);
  }
  std::vector<Path> paths{staging_.target() / record};
  for (const std::string& name : others) paths.push_back(staging_.target() / name);
  return paths;
}

std::string PendingFolder::encode_index(const Names& weights) const {
  return shardkeep::encode_index(file_of_key_, weights, tensor_bytes_);
}

// Those that a reader starts from come first.
Names StagedFolder::find_earlier() const {
  Names names = files_.list(staging_.target());
  std::erase_if(names, [&](const std::string& name) { return !is_exported_name(name, stem_); });
  std::stable_partition(names.begin(), names.end(), is_loadable_name);
  return names;
}

bool PendingFolder::changes_configs(Files& files, const Path& target) const {
  return std::any_of(configs_.begin(), configs_.end(), [&](const auto& config) {
    const Path path = target / config.first;
    const std::optional<FileStatus> status = files.status(path);
    return !status || status->size != config.second.size() ||
           read_whole_file(files, path, status->size) != config.second;
  });
}

// Puts the new weights in force under names of their own, which frees those of the earlier ones.
bool StagedFolder::bridge() {
  const Path& target = staging_.target();
  const std::string stem = fmt::format("{}-shardkeep-{}", stem_, staging_.id());
  Names links;
  for (std::size_t i = 1; i <= weights_.size(); ++i) {
    links.push_back(numbered_file_name(stem, i, weights_.size()));
  }
  const Path index = staging_.path() / index_file_name(stem);
  write_whole_file(files_, index, encode_index(links));
  try {
    for (std::size_t i = 0; i < links.size(); ++i) {
      if (!files_.open(staging_.path() / weights_[i])->link(target / links[i])) return false;
    }
    files_.sync_directory(target);
    files_.rename(index, target / index_file_name(stem_));
  } catch (const Error&) {
    if (!files_.status(index)) throw;
    for (const std::string& link : links) files_.remove(target / link);
    throw;
  }
  return true;
}

void StagedFolder::replace_earlier(const Names& others, const std::string& record) {
  const Path& target = staging_.target();
  const Names earlier = find_earlier();
  const std::set<std::string_view> kept(weights_.begin(), weights_.end());
  const bool takes_names = weights_.size() > 1 && std::any_of(earlier.begin(), earlier.end(),
                                                              [&](const std::string& name) {
                                                                return kept.contains(name);
                                                              });
  const bool has_new_configs = changes_configs(files_, target);
  Moves moves(files_, staging_.path() / "earlier");
  try {
    // 1. Nothing may lead a reader to a mixture of earlier and new files.
    if (has_new_configs || (takes_names && !bridge())) {
      for (const std::string& name : earlier) {
        if (is_loadable_name(name)) moves.set_aside(target / name);
      }
      moves.sync_aside();
    }
    files_.sync_directory(target);
    // 2. All that the record needs.
    for (const std::string& name : others) {
      if (!has_new_configs && configs_.contains(name)) continue;
      moves.set_aside(target / name);
      moves.move(staging_.path() / name, target / name);
    }
    // 3. The record, whose rename is the commit point.
    staging_.publish_into_target({}, record);
  } catch (const Error&) {
    if (files_.status(staging_.path() / record)) moves.take_back(target);
    throw;
  }
  // 4. What is left of the earlier export.
  for (const std::string& name : find_earlier()) {
    if (name == record || kept.contains(name)) continue;
    files_.remove(target / name);
    if (is_loadable_name(name)) files_.sync_directory(target);
  }
}

}  // namespace shardkeep
