#include "store/catalog.h"

#include <algorithm>
#include <tuple>

#include "base/thread.h"
#include "bucket/bucket.h"
#include "format/bundle.h"
#include "format/names.h"
#include "io/url.h"

namespace shardkeep {
namespace {

constexpr std::size_t kDigitsAt = std::string_view("checkpoint-").size();
constexpr std::size_t kMostDigits = 18;
// Each look takes a few round trips on a network file system.
constexpr std::size_t kNamesPerThread = 128;
constexpr std::size_t kMostThreads = 8;

std::pair<std::string, std::string> split_path(const Path& path) {
  const std::size_t name = path.native().rfind('/') + 1;
  return {path.native().substr(0, name), path.native().substr(name)};
}

bool has_lost_its_manifest(Files& files, const Path& checkpoint) {
  const Names names = files.list(checkpoint);
  if (std::ranges::binary_search(names, kTombstoneName)) return false;
  std::set<std::string> ids;
  for (const std::string& name : names) {
    if (is_data_file_name(name)) ids.insert(id_in(name));
  }
  return std::ranges::any_of(ids, [&](const std::string& id) {
    return !files.status(checkpoint.parent_path() / marker_name(id));
  });
}

}  // namespace

bool is_numbered_name(std::string_view name) {
  return (name.starts_with("checkpoint-") || name.starts_with("checkpoint_")) &&
         name.size() > kDigitsAt &&
         name.find_first_not_of("0123456789", kDigitsAt) == std::string_view::npos;
}

std::int64_t next_checkpoint_number(Files& files, const Path& directory) {
  std::int64_t next = 0;
  for (const std::string& name : files.list(directory)) {
    if (is_numbered_name(name) && name.starts_with("checkpoint_") &&
        name.size() <= kDigitsAt + kMostDigits) {
      next = std::max<std::int64_t>(next, std::stoll(name.substr(kDigitsAt)) + 1);
    }
  }
  return next;
}

std::optional<Listing> Catalog::look_at(const Path& checkpoint, ListOptions list_options) {
  if (auto listing = look_at_folder(checkpoint, list_options)) return listing;
  if (!list_options.finds_bundles) return std::nullopt;
  const std::optional<FileStatus> status = files_.status(checkpoint);
  return status ? look_at_file(checkpoint, *status, list_options) : std::nullopt;
}

std::optional<Listing> Catalog::look_at_file(const Path& checkpoint, const FileStatus& status,
                                             ListOptions list_options) {
  if (!is_bundle(files_, checkpoint, status)) return std::nullopt;
  const bool whole = list_options.checks_whole_manifests;
  return recall_or_read(checkpoint, status, whole, [&] {
    Bundle bundle(files_, checkpoint, status);
    return read_manifest_head(bundle, checkpoint, status, whole);
  });
}

std::optional<Listing> Catalog::look_at_folder(const Path& checkpoint, ListOptions list_options) {
  if (list_options.trusts_memory) {
    const auto [directory, name] = split_path(checkpoint);
    const std::lock_guard lock(mutex_);
    if (const Known& known = known_[directory][name]; !known.head.id.empty()) {
      return Listing{known.head, checkpoint};
    }
  }
  const Path manifest = checkpoint / kManifestName;
  std::optional<FileStatus> status = files_.status(manifest);
  // What a commit or a pruning makes of one look is gone at the next.
  for (bool is_repeated = false;;) {
    std::optional<Listing> listing = look_once(checkpoint, status, list_options);
    if (!listing || !listing->problem) return listing;
    const std::optional<FileStatus> before = std::exchange(status, files_.status(manifest));
    if (before == status && is_repeated) return listing;
    is_repeated = before == status;
  }
}

std::optional<Listing> Catalog::look_once(const Path& checkpoint,
                                          const std::optional<FileStatus>& manifest,
                                          ListOptions list_options) {
  if (!manifest) {
    // An upload may land in a bucket after its save has been given up.
    if (!list_options.finds_lost_manifests || is_url(checkpoint)) return std::nullopt;
    const std::optional<FileStatus> directory = files_.status(checkpoint);
    if (!directory || !directory->is_directory) return std::nullopt;
    if (!has_lost_its_manifest(files_, checkpoint)) return std::nullopt;
    return Listing{ManifestHead(), checkpoint,
                   Error(SK_ERROR_DAMAGED, "{} is missing", kManifestName)};
  }
  const bool whole = list_options.checks_whole_manifests;
  return recall_or_read(checkpoint, *manifest, whole,
                        [&] { return read_manifest_head(files_, checkpoint, *manifest, whole); });
}

Listing Catalog::recall_or_read(const Path& checkpoint, const FileStatus& status, bool whole,
                                const std::function<ManifestHead()>& read) {
  const auto [directory, name] = split_path(checkpoint);
  {
    const std::lock_guard lock(mutex_);
    const Known& known = known_[directory][name];
    if (!known.head.id.empty() && known.status == status && (known.is_checked_whole || !whole)) {
      return Listing{known.head, checkpoint};
    }
  }
  try {
    Listing listing{read(), checkpoint};
    const std::lock_guard lock(mutex_);
    known_[directory][name] = {status, whole, listing};
    return listing;
  } catch (const Error& error) {
    return Listing{ManifestHead(), checkpoint, error};
  }
}

std::vector<Listing> Catalog::collect(const Path& directory, ListOptions list_options,
                                      bool wants_all) {
  std::vector<Listing> listings;
  Names seen;
  for (Names names; (names = files_.list_folders(directory)) != seen;) {
    std::atomic<bool> may_lack_one = false;
    std::mutex adding;
    const auto add = [&](Listing&& listing) {
      const std::lock_guard lock(adding);
      listings.push_back(std::move(listing));
    };
    const auto look = [&](const std::string& name) {
      if (is_scratch_name(name) || std::binary_search(seen.begin(), seen.end(), name)) return;
      try {
        ListOptions own = list_options;
        own.finds_bundles = own.finds_bundles && may_name_a_bundle(name);
        std::optional<Listing> listing = look_at(directory / name, own);
        if (listing) return add(std::move(*listing));
        if (!files_.status(directory / name)) may_lack_one = true;
      } catch (const Error& error) {
        // Other directories that we may not read, such as lost+found, are not ours.
        if (is_numbered_name(name)) add({ManifestHead(), directory / name, error});
      }
    };
    if (wants_all) {
      listings.reserve(names.size());
      share_out(names,
                is_url(directory) ? std::min(names.size(), kParallelRequests)
                                  : std::min(names.size() / kNamesPerThread, kMostThreads),
                look);
    } else {
      for (const std::string& name : names) {
        look(name);
        if (!listings.empty()) return listings;
      }
    }
    // One is pruned only after a newer one has come, which the names may be too old to have.
    const bool is_first = std::exchange(seen, std::move(names)).empty();
    if (!may_lack_one && !(is_first && listings.empty())) break;
  }
  const std::lock_guard lock(mutex_);
  std::erase_if(known_[split_path(directory / "any").first], [&](const auto& entry) {
    return !std::binary_search(seen.begin(), seen.end(), entry.first);
  });
  return listings;
}

std::vector<Listing> Catalog::list(const Path& directory, ListOptions list_options) {
  std::vector<Listing> found = collect(directory, list_options, true);
  // They are costly to move.
  std::vector<Listing*> order;
  order.reserve(found.size());
  for (Listing& listing : found) order.push_back(&listing);
  const auto rank = [](const Listing* one) {
    return std::tuple(one->problem.has_value(), one->moment.clock, one->sequence, one->step,
                      std::string_view(one->path.native()));
  };
  std::ranges::sort(order, std::greater(), rank);
  std::vector<Listing> listings;
  listings.reserve(found.size());
  for (Listing* listing : order) listings.push_back(std::move(*listing));
  return listings;
}

std::optional<Listing> find_commit(Files& files, const Path& target, const std::string& id) {
  std::optional<Listing> there = Catalog(files).look_at(target, {.finds_lost_manifests = false});
  if (there && there->problem && there->problem->code() == SK_ERROR_IO)
    throw Error(*there->problem);
  return there && there->id == id ? there : std::nullopt;
}

bool Catalog::has_any(const Path& directory) { return !collect(directory, {}, false).empty(); }

void Catalog::note_damaged(const std::string& id) {
  const std::lock_guard lock(mutex_);
  damaged_.insert(id);
}

void Catalog::forget_damage(const std::string& id) {
  const std::lock_guard lock(mutex_);
  damaged_.erase(id);
}

bool Catalog::is_known_damaged(const std::string& id) {
  const std::lock_guard lock(mutex_);
  return damaged_.contains(id);
}

std::vector<Listing> Catalog::resolve(const Path& path) {
  if (auto listing = look_at_folder(path, {})) return {std::move(*listing)};
  const std::optional<FileStatus> status = files_.status(path);
  if (!status) throw Error(SK_ERROR_CALL, "{} does not exist", path.string());
  if (!status->is_directory) {
    if (auto listing = look_at_file(path, *status, {})) return {std::move(*listing)};
    throw Error(SK_ERROR_CALL,
                "{} is a file, but no Shardkeep checkpoint. If it is a part of one, give the "
                "directory. For those of other tools, see `shardkeep import`",
                path.string());
  }
  std::vector<Listing> listings = list(path);
  if (listings.empty()) {
    if (!files_.status(path)) throw Error(SK_ERROR_CALL, "{} does not exist", path.string());
    throw Error(
        SK_ERROR_DAMAGED,
        "{} has no {} and no checkpoints in it. For those of other tools, see `shardkeep import`",
        path.string(), kManifestName);
  }
  return listings;
}

}  // namespace shardkeep
