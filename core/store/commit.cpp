#include "store/commit.h"

#include <fmt/chrono.h>

#include <algorithm>
#include <ctime>
#include <set>

#include "store/attachments.h"

namespace shardkeep {
namespace {

// Those of the checkpoint that is about to be replaced, less the ones that the new one has too.
Names stale_attachments(FileSystem& files, Catalog& catalog, const Path& target,
                        const Names& current) {
  const std::optional<Listing> old = catalog.look_at(target);
  if (!old || old->problem) return {};
  Names stale = read_manifest(files, target).attached;
  const std::set<std::string> kept(current.begin(), current.end());
  std::erase_if(stale, [&](const std::string& path) { return kept.contains(path); });
  return stale;
}

// What a hook wrote beside its folder is no part of the checkpoint, and goes beside that.
void move_neighbours(FileSystem& files, const Staging& staging) {
  const Path parent = staging.draft().parent_path();
  if (files.list(parent).size() == 1) return;
  const Path aside = staging.path() / pending_name(staging.id());
  files.rename(staging.draft(), aside);
  check_fit(files, parent, staging.target().parent_path());
  move_tree(files, parent, staging.target().parent_path());
  files.create_directory(parent);
  files.rename(aside, staging.draft());
}

void place_attachments(FileSystem& files, const Path& checkpoint, const std::string& id) {
  const Path pending = checkpoint / pending_name(id);
  const std::optional<FileStatus> status = files.status(pending);
  if (status && !status->is_link) move_tree(files, pending, checkpoint);
}

}  // namespace

void commit(FileSystem& files, Catalog& catalog, Staging& staging, Manifest& manifest, bool adds) {
  Names names;
  for (const FileRecord& file : manifest.files) {
    // Opening, unlike asking for the status, makes NFS look past its cache.
    if (files.open(staging.path() / file.name)->size() != file.bytes) {
      throw Error(SK_ERROR_IO, "{} does not have the {} bytes that were written to it",
                  (staging.path() / file.name).string(), file.bytes);
    }
    names.push_back(file.name);
  }
  manifest.id = staging.id();
  manifest.created = fmt::format("{:%Y-%m-%dT%H:%M:%SZ}", fmt::gmtime(std::time(nullptr)));
  manifest.sequence = 1;
  for (const Listing& sibling : catalog.list(staging.target().parent_path())) {
    manifest.sequence = std::max(manifest.sequence, sibling.sequence + 1);
  }
  const Path& target = staging.target();
  if (files.status(staging.draft())) {
    check_fit(files, staging.draft(), target);
    manifest.attached = seal_attachments(files, staging.draft());
    move_neighbours(files, staging);
  }
  Names stale = stale_attachments(files, catalog, target, manifest.attached);
  if (adds) {
    manifest.attached.insert(manifest.attached.end(), stale.begin(), stale.end());
    stale.clear();
  }
  write_whole_file(files, staging.path() / kManifestName, encode_manifest(manifest));
  staging.publish(names, kManifestName);
  if (!staging.is_merged()) return;
  try {
    remove_attachments(files, target, stale);
    place_attachments(files, target, manifest.id);
  } catch (const Error& error) {
    throw error.within("it is committed, but its hooks' files are not in place until it is loaded");
  }
}

void complete_commit(FileSystem& files, const Listing& checkpoint) {
  if (!files.status(checkpoint.path / pending_name(checkpoint.id))) return;
  const CommitLock lock(files, checkpoint.path);
  place_attachments(files, checkpoint.path, checkpoint.id);
}

void remove_superseded_files(FileSystem& files, const Path& checkpoint, const Manifest& manifest) {
  std::set<std::string> current;
  for (const FileRecord& file : manifest.files) current.insert(file.name);
  for (const std::string& name : files.list(checkpoint)) {
    const bool is_ours = is_data_file_name(name) || is_pending_name(name);
    if (is_ours && !current.contains(name)) files.remove(checkpoint / name);
  }
}

void prune(FileSystem& files, Catalog& catalog, const Path& saved, std::int64_t keep,
           const Path& spared) {
  if (!is_numbered_name(saved.filename().string())) return;
  const Path directory = saved.parent_path();
  const bool spares = spared != saved && spared.parent_path() == directory &&
                      is_numbered_name(spared.filename().string()) && files.status(spared);
  std::int64_t kept = spares ? 2 : 1;
  for (const Listing& listing : catalog.list(directory)) {
    const std::string name = listing.path.filename();
    if (listing.problem || listing.path == saved || listing.path == spared ||
        !is_numbered_name(name))
      continue;
    const std::optional<FileStatus> status = files.status(listing.path);
    if (!status || status->is_link) continue;
    if (kept < keep) {
      // A damaged one must not take the place of a whole one.
      if (!catalog.is_known_damaged(listing.id)) ++kept;
      continue;
    }
    // Moved away first, so that no script ever sees half of a checkpoint under its name.
    const Scratch trash(files, directory);
    files.rename(listing.path, trash.path() / name);
    files.sync_directory(directory);
    files.remove(trash.path() / name);
  }
}

}  // namespace shardkeep
