#include "store/catalog.h"

#include <algorithm>
#include <tuple>

#include "store/names.h"

namespace shardkeep {
namespace {

constexpr std::size_t kDigitsAt = std::string_view("checkpoint-").size();
constexpr std::size_t kMostDigits = 18;

Listing read_listing(FileSystem& files, const Path& checkpoint) {
  try {
    const Manifest manifest = read_manifest(files, checkpoint);
    Listing listing{checkpoint,    std::nullopt,   manifest.id,      manifest.sequence,
                    manifest.step, manifest.ranks, manifest.bytes(), manifest.created};
    listing.metrics = manifest.metrics;
    std::set<std::string_view> seen;
    for (const ObjectInfo& object : manifest.objects) {
      if (object.kind == SK_KIND_MODEL && seen.insert(object.strategy).second) {
        listing.strategies.push_back(object.strategy);
      }
    }
    return listing;
  } catch (const Error& error) {
    return {checkpoint, error};
  }
}

bool has_lost_its_manifest(const Names& names) {
  return std::any_of(names.begin(), names.end(), is_data_file_name) &&
         !std::binary_search(names.begin(), names.end(), kTombstoneName);
}

}  // namespace

bool is_numbered_name(std::string_view name) {
  return (name.starts_with("checkpoint-") || name.starts_with("checkpoint_")) &&
         name.size() > kDigitsAt &&
         name.find_first_not_of("0123456789", kDigitsAt) == std::string_view::npos;
}

std::int64_t next_checkpoint_number(FileSystem& files, const Path& directory) {
  std::int64_t next = 0;
  for (const std::string& name : files.list(directory)) {
    if (is_numbered_name(name) && name.starts_with("checkpoint_") &&
        name.size() <= kDigitsAt + kMostDigits) {
      next = std::max<std::int64_t>(next, std::stoll(name.substr(kDigitsAt)) + 1);
    }
  }
  return next;
}

std::optional<Listing> Catalog::look_at(const Path& checkpoint) {
  const std::optional<FileStatus> status = files_.status(checkpoint / kManifestName);
  if (!status) {
    const std::optional<FileStatus> directory = files_.status(checkpoint);
    if (!directory || !directory->is_directory) return std::nullopt;
    if (!has_lost_its_manifest(files_.list(checkpoint))) return std::nullopt;
    return read_listing(files_, checkpoint);
  }
  const std::lock_guard lock(mutex_);
  auto& [known_status, listing] = known_[checkpoint];
  if (known_status != *status || listing.problem) {
    listing = read_listing(files_, checkpoint);
    known_status = *status;
  }
  return listing;
}

std::vector<Listing> Catalog::list(const Path& directory) {
  const Names names = files_.list(directory);
  std::vector<Listing> listings;
  for (const std::string& name : names) {
    if (is_scratch_name(name)) continue;
    try {
      if (auto listing = look_at(directory / name)) listings.push_back(std::move(*listing));
    } catch (const Error& error) {
      // Other directories that we may not read, such as lost+found, are not ours.
      if (is_numbered_name(name)) listings.push_back({directory / name, error});
    }
  }
  std::sort(listings.begin(), listings.end(), [](const Listing& a, const Listing& b) {
    return std::tuple(a.problem.has_value(), a.sequence, a.step, a.path) >
           std::tuple(b.problem.has_value(), b.sequence, b.step, b.path);
  });

  const std::lock_guard lock(mutex_);
  std::erase_if(known_, [&](const auto& entry) {
    return entry.first.parent_path() == directory &&
           !std::binary_search(names.begin(), names.end(), entry.first.filename().string());
  });
  return listings;
}

void Catalog::note_damaged(const std::string& id) {
  const std::lock_guard lock(mutex_);
  damaged_.insert(id);
}

bool Catalog::is_known_damaged(const std::string& id) {
  const std::lock_guard lock(mutex_);
  return damaged_.contains(id);
}

std::vector<Listing> Catalog::resolve(const Path& path) {
  const std::optional<FileStatus> status = files_.status(path);
  if (!status) throw Error(SK_ERROR_CALL, "{} does not exist", path.string());
  if (!status->is_directory) {
    throw Error(SK_ERROR_CALL, "{} is a file; a checkpoint is a directory", path.string());
  }
  if (auto listing = look_at(path)) return {std::move(*listing)};
  std::vector<Listing> listings = list(path);
  if (listings.empty()) {
    throw Error(
        SK_ERROR_DAMAGED,
        "{} has no {} and no checkpoints in it. For those of other tools, see `shardkeep import`",
        path.string(), kManifestName);
  }
  return listings;
}

}  // namespace shardkeep
