#include "store/posix/removal.h"

#include "format/file_check.h"
#include "staging/scratch.h"
#include "store/posix/attachments.h"
#include "store/posix/commit.h"

namespace shardkeep {
namespace {

void list_tree(FileSystem& files, const Path& root, const Path& within, Names& paths) {
  for (const std::string& name : files.list(root / within)) {
    paths.push_back(within / name);
    if (is_real_directory(files.status(root / within / name))) {
      list_tree(files, root, within / name, paths);
    }
  }
}

Names list_tree(FileSystem& files, const Path& root) {
  Names paths;
  list_tree(files, root, "", paths);
  return paths;
}

void check_removable(FileSystem& files, const Path& checkpoint, const Names& paths) {
  for (const std::string& path : paths) {
    if (files.may_remove(checkpoint / path)) continue;
    throw Error(SK_ERROR_IO,
                "{} stays, since this job may not remove {} in it; remove it as its owner",
                checkpoint.string(), path);
  }
}

void discard_directory(FileSystem& files, const Path& directory) {
  const Names paths = list_tree(files, directory);
  check_removable(files, directory, paths);
  // Without a lock file, so that a full disk can be pruned.
  const Path parent = directory.parent_path();
  const Path doomed =
      parent / fmt::format("{}{}{}", kScratchPrefix, random_token(kIdDigits), kDoomedSuffix);
  files.rename(directory, doomed);
  files.sync_directory(parent);
  try {
    files.remove(doomed);
  } catch (const Error& error) {
    // A part is no checkpoint, and each later save tries again to remove it.
    if (list_tree(files, doomed) != paths) throw;
    files.rename(doomed, directory);
    throw error.within(directory.string() + " stays");
  }
}

// Whether the directory has more than the checkpoint, once what dead saves left there is cleared.
bool is_shared(FileSystem& files, const Path& checkpoint, const Manifest& manifest) {
  if (!has_foreign_files(files, checkpoint, manifest)) return false;
  clear_abandoned(files, checkpoint);
  {
    const CommitLock lock(files, checkpoint);
    settle(files, checkpoint);
  }
  return has_foreign_files(files, checkpoint, manifest);
}

}  // namespace

void remove_checkpoint(FileSystem& files, const Listing& checkpoint, bool takes_foreign_files) {
  const Path& path = checkpoint.path;
  if (!files.may_remove(path)) {
    throw Error(SK_ERROR_IO, "{} stays, since this job may not remove it; remove it as its owner",
                path.string());
  }
  if (takes_foreign_files) return discard_directory(files, path);
  const Manifest manifest = read_manifest(files, path);
  if (manifest.id != checkpoint.id) return;  // another has been saved or copied over it
  if (!is_shared(files, path, manifest)) return discard_directory(files, path);
  Names own = paths_of(manifest.attached);
  for (const FileRecord& file : manifest.files) own.push_back(file.name);
  std::erase_if(own, [&](const std::string& one) { return !find_listed(files, path, one); });
  check_removable(files, path, own);
  {
    const CommitLock lock(files, path);
    if (read_manifest(files, path).id != checkpoint.id) return;
    files.rename(path / kManifestName, path / kTombstoneName);
    settle(files, path);
  }
  remove_if_empty(files, path);
}

}  // namespace shardkeep
