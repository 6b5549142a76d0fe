#include "cli/sources/source.h"

#include <algorithm>

#include "cli/terminal/progress.h"
#include "format/bundle.h"
#include "format/file_check.h"
#include "store/catalog.h"
#include "store/lineage.h"

namespace shardkeep {
namespace {

bool has_weights(const Path& directory) {
  try {
    const Names names = metered_files().list(directory);
    return std::any_of(names.begin(), names.end(), is_weight_set_name);
  } catch (const Error&) {
    return false;  // a file, or another user's directory
  }
}

bool is_run(const Path& directory) { return Catalog(metered_files()).has_any(directory); }

std::unique_ptr<Checkpoint> hold_newest(const Path& path, Names& warnings) {
  const std::vector<Listing> listings = Catalog(metered_files()).resolve(path);
  for (auto listing = listings.begin();; ++listing) {
    try {
      if (listing->problem) throw Error(*listing->problem);
      std::unique_ptr<Checkpoint> checkpoint = Checkpoint::hold(metered_store(), listing->path);
      if (auto doubt = explain_doubt(listing->path, checkpoint->manifest(), listings)) {
        warnings.push_back(std::move(*doubt));
      }
      return checkpoint;
    } catch (const Error& error) {
      if (error.code() == kTakenAway) throw;
      const Error problem = error.within(listing->path.string() + " cannot be read");
      if (listing + 1 == listings.end()) throw Error(problem);
      warnings.push_back(fmt::format(
          "{}; it is passed over, and may be the newest, so check it with `shardkeep verify`",
          problem.what()));
    }
  }
}

// A header that cannot be read may be that of a file which is needed.
bool may_have_any(Files& files, const Path& file, const std::set<std::string>& tensors) {
  try {
    const Header header = read_header(*files.open(file));
    return std::any_of(header.pieces.begin(), header.pieces.end(),
                       [&](const StoredPiece& piece) { return tensors.contains(piece.name); });
  } catch (const Error&) {
    return true;
  }
}

}  // namespace

bool is_folder(const Path& path) {
  return metered_files().status(path).value_or(FileStatus()).is_directory;
}

std::vector<Path> find_weight_folders(const Path& directory) {
  if (Catalog(metered_files()).look_at(directory)) return {};
  std::vector<Path> folders{directory};
  for (const std::string& name : is_run(directory) ? Names() : metered_files().list(directory)) {
    if (!is_scratch_name(name) && !name.starts_with('.')) folders.push_back(directory / name);
  }
  std::erase_if(folders, [](const Path& folder) { return !has_weights(folder); });
  return folders;
}

bool is_safetensors_path(const Path& path) {
  const std::optional<FileStatus> status = metered_files().status(path);
  if (!status) return false;
  return status->is_directory
             ? !is_run(path) && !find_weight_folders(path).empty()
             : is_weight_set_name(path.filename()) && !is_bundle(metered_files(), path, *status);
}

Source::Source(const Path& path, Names& warnings) {
  if (!is_safetensors_path(path)) {
    checkpoint_ = hold_newest(path, warnings);
    if (find_weight_folders(path).empty()) return;
    warnings.push_back(
        fmt::format("{} stands for {}; for the safetensors beside that, name their file or index",
                    path.string(), checkpoint_->path().filename().string()));
    return;
  }
  weights_ = std::make_unique<WeightSet>(metered_files(), choose_weight_set(metered_files(), path));
  weights_->require_sound();
  warnings.insert(warnings.end(), weights_->warnings.begin(), weights_->warnings.end());
  const auto name_of = [](const std::string& key) { return kDefaultObject + ('/' + key); };
  for (const WeightSet::Tensor& tensor : weights_->tensors) {
    const StoredPiece& piece = tensor.piece;
    index_.tensors.push_back({name_of(piece.name), piece.dtype, piece.box.sizes});
    places_[name_of(piece.name)] = &tensor;
  }
  for (const auto& [key, kept] : weights_->ties) {
    index_.aliases.push_back({name_of(key), name_of(kept)});
  }
}

std::string Source::choose_object(const std::optional<std::string>& named) const {
  if (!checkpoint_) return kDefaultObject;
  const Manifest& manifest = checkpoint_->manifest();
  std::string name = named.value_or(kDefaultObject);
  if (manifest.find_object(name) != nullptr) return name;
  Names all;
  Names models;
  for (const ObjectInfo& object : manifest.objects) {
    if (!object.name.starts_with('@')) all.push_back(object.name);
    if (object.kind == SK_KIND_MODEL && !object.name.starts_with('@'))
      models.push_back(object.name);
  }
  if (!named && models.size() == 1) return models[0];
  throw Error(SK_ERROR_CALL, "{} has no object '{}'; with --object, choose among {}",
              path().string(), name, list_names(all, 20));
}

const TensorInfo& Source::add_converted(const ExportedTensor& tensor) {
  // No stored name starts with a slash.
  const std::string name = '/' + tensor.info.name;
  ExportedTensor& added = converted_[name] = tensor;
  added.info.name = name;
  return added.info;
}

void Source::open(std::set<std::string> tensors) {
  if (!checkpoint_) return;
  for (const auto& [name, converted] : converted_) {
    for (const TensorInfo& stored : converted.source.sources()) tensors.insert(stored.name);
  }
  std::vector<const FileRecord*> needed;
  std::uint64_t bytes = 0;
  for (const FileRecord& file : checkpoint_->manifest().files) {
    if (file.rank || checkpoint_->is_read_by_range()) continue;
    if (!may_have_any(checkpoint_->files(), path() / file.name, tensors)) continue;
    bytes += needed.emplace_back(&file)->bytes;
  }
  const auto is_wanted = [&](const JointFile::Range& one) { return tensors.contains(one.tensor); };
  for (std::size_t i = 0; i < checkpoint_->manifest().joint.size(); ++i) {
    if (checkpoint_->is_read_by_range() ||
        std::ranges::none_of(checkpoint_->manifest().joint[i].ranges, is_wanted))
      continue;
    bytes += needed.emplace_back(&checkpoint_->joint_files()[i])->bytes;
  }
  const Progress progress("verifying", bytes);
  explaining_damage([&] {
    for (const FileRecord* file : needed) {
      const auto damage =
          find_damage(checkpoint_->files(), path(), {file->name, file->bytes, file->checksum});
      if (damage) throw Error(SK_ERROR_DAMAGED, "{}", *damage);
    }
    checkpoint_->open(std::nullopt, false);
  });
}

void Source::explaining_damage(const std::function<void()>& work) const {
  try {
    work();
  } catch (const Error& error) {
    if (error.code() != SK_ERROR_DAMAGED) throw;
    check_unchanged();
    throw error.within(path().string() + " is damaged");
  }
}

void Source::check_unchanged() const {
  if (checkpoint_) checkpoint_->check_unchanged();
}

void Source::read(const TensorInfo& tensor, std::int64_t begin, std::int64_t count,
                  std::byte* packed) {
  const std::int64_t width = tensor.dtype.bytes;
  if (const auto converted = converted_.find(tensor.name); converted != converted_.end()) {
    auto& [name, elements] = last_converted_;
    if (std::exchange(name, tensor.name) != tensor.name) {
      elements = convert(converted->second.source, width, std::bind_front(&Source::read, this));
    }
    std::copy_n(elements.data() + begin * width, count * width, packed);
    return;
  }
  if (checkpoint_) {
    for (const View& part : packed_views(packed, Box::whole(tensor.shape), begin, count, width)) {
      explaining_damage([&] { checkpoint_->read(tensor, part); });
    }
    return;
  }
  const auto& [file, piece] = *places_.at(tensor.name);
  if (!input_ || open_file_ != file) input_ = metered_files().open(weights_->files[file]);
  open_file_ = file;
  input_->read(piece.offset + begin * width, packed, count * width);
}

}  // namespace shardkeep
