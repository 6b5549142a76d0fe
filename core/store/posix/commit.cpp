#include "store/posix/commit.h"

#include <algorithm>
#include <set>

#include "base/thread.h"
#include "format/file_check.h"
#include "store/posix/attachments.h"

namespace shardkeep {
namespace {

// What a hook wrote beside its folder is no part of the checkpoint, and goes beside that.
void move_neighbours(FileSystem& files, const Staging& staging) {
  const Path parent = staging.draft().parent_path();
  if (!files.status(staging.draft()) || files.list(parent).size() == 1) return;
  const Path aside = staging.path() / pending_name(staging.id());
  files.rename(staging.draft(), aside);
  check_fit(files, parent, staging.target().parent_path());
  move_tree(files, parent, staging.target().parent_path());
  files.create_directory(parent);
  files.rename(aside, staging.draft());
}

// A hook that links to its folder, as "latest", knows only the draft's path.
void redirect_links(const Staging& staging) {
  const Path parent = staging.draft().parent_path();
  std::vector<Path> links;
  std::error_code no_draft;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(parent, no_draft)) {
    if (entry.is_symlink()) links.push_back(entry.path());
  }
  for (const Path& link : links) {
    const Path within = std::filesystem::read_symlink(link).lexically_relative(parent);
    if (within.empty() || *within.begin() == "..") continue;
    std::filesystem::remove(link);
    std::filesystem::create_symlink(staging.target().parent_path() / within, link);
  }
}

void stage_manifest(FileSystem& files, const Staging& staging, const Manifest& manifest) {
  write_whole_file(files, staging.path() / kManifestName, encode_manifest(manifest));
}

// The pending directory goes last, so while it is there this is still to be done.
void place_attachments(FileSystem& files, const Path& checkpoint, const Manifest& manifest) {
  const Path pending = checkpoint / pending_name(manifest.id);
  if (!is_real_directory(files.status(pending))) return;
  for (const std::string& name : files.list(pending)) {
    if (is_reserved_name(name)) files.remove(pending / name);  // no save put it there
  }
  remove_attachments(files, checkpoint, manifest.superseded);
  move_tree(files, pending, checkpoint);
}

void clear_under_tombstone(FileSystem& files, const Path& directory) {
  if (const auto pruned = read_manifest_if_sound(files, directory, kTombstoneName)) {
    remove_attachments(files, directory, paths_of(pruned->attached));
  }
  remove_superseded_files(files, directory, Manifest());
  files.remove(directory / kReadmeName);
  files.sync_directory(directory);
  files.remove(directory / kTombstoneName);
}

bool has_committed_files(const Names& names) {
  return std::any_of(names.begin(), names.end(), [](const std::string& name) {
    return name == kManifestName || is_data_file_name(name);
  });
}

// Until the manifest follows them, the data files would look like a checkpoint that had lost it.
void publish_under_tombstone(FileSystem& files, Staging& staging, const Names& names) {
  const Path& target = staging.target();
  try {
    write_whole_file(files, target / kTombstoneName, "");
    files.sync_directory(target);
    staging.publish_into_target(names, kManifestName);
  } catch (const Error& error) {
    try {
      settle(files, target);
    } catch (const Error&) {
      throw Error(error);  // it says more
    }
    throw;
  }
}

void commit_into_target(FileSystem& files, Staging& staging, Manifest& manifest, bool adds) {
  const Path& target = staging.target();
  staging.lock_target();
  const std::optional<Manifest> old = settle(files, target);
  const bool has_draft = !manifest.attached.empty();
  if (has_draft) check_fit(files, staging.draft(), target);
  move_neighbours(files, staging);
  if (old) inherit(*old, manifest, adds);
  stage_manifest(files, staging, manifest);

  Names names{kReadmeName};
  for (const FileRecord& file : manifest.files) names.push_back(file.name);
  if (has_draft || !manifest.superseded.empty()) {
    const Path pending = staging.path() / names.emplace_back(pending_name(manifest.id));
    has_draft ? files.rename(staging.draft(), pending) : files.create_directory(pending);
  }
  const bool is_first = !has_committed_files(files.list(target));
  is_first ? publish_under_tombstone(files, staging, names)
           : staging.publish_into_target(names, kManifestName);
  try {
    place_attachments(files, target, manifest);
  } catch (const Error& error) {
    throw error.within("some of its files are not in place until it is loaded");
  }
  if (is_first) files.remove(target / kTombstoneName);
}

}  // namespace

void commit(FileSystem& files, Staging& staging, Manifest& manifest, bool adds) {
  // Over a network, each takes a round trip.
  const std::size_t helpers = std::min<std::size_t>(manifest.files.size() / 512, 31);
  share_out(manifest.files, helpers, [&](const FileRecord& file) {
    check_written_size(files, staging.path() / file.name, file.bytes);
  });
  write_whole_file(files, staging.path() / kReadmeName, kReadmeText);
  const Path& target = staging.target();
  manifest.attached.clear();
  manifest.superseded.clear();
  if (files.status(staging.draft())) {
    redirect_links(staging);
    manifest.attached = seal_attachments(files, staging.draft());
  }
  if (!files.status(target)) {
    move_neighbours(files, staging);
    stage_manifest(files, staging, manifest);
    if (staging.publish_as_new(kManifestName)) return;
    files.remove(staging.path() / kManifestName);
  }
  commit_into_target(files, staging, manifest, adds);
}

void complete_commit(FileSystem& files, const Listing& checkpoint) {
  if (!files.status(checkpoint.path / pending_name(checkpoint.id))) return;
  const CommitLock lock(files, checkpoint.path);
  settle(files, checkpoint.path);
}

void remove_superseded_files(FileSystem& files, const Path& checkpoint, const Manifest& manifest) {
  std::set<std::string> current;
  for (const FileRecord& file : manifest.files) current.insert(file.name);
  for (const std::string& name : files.list(checkpoint)) {
    const bool is_ours = is_data_file_name(name) || is_pending_name(name);
    if (is_ours && !current.contains(name)) files.remove(checkpoint / name);
  }
}

std::optional<Manifest> settle(FileSystem& files, const Path& directory) {
  // A job that was killed may not have synced its last rename, on which all that follows rests.
  files.sync_directory(directory);
  const bool has_tombstone = files.status(directory / kTombstoneName).has_value();
  if (!files.status(directory / kManifestName)) {
    if (has_tombstone) clear_under_tombstone(files, directory);
    return std::nullopt;
  }
  std::optional<Manifest> manifest = read_manifest_if_sound(files, directory);
  if (manifest) {
    place_attachments(files, directory, *manifest);
    remove_superseded_files(files, directory, *manifest);
  }
  if (has_tombstone) files.remove(directory / kTombstoneName);
  return manifest;
}

}  // namespace shardkeep
