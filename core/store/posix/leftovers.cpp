#include "store/posix/leftovers.h"

#include <algorithm>

#include "format/file_check.h"
#include "store/posix/commit.h"

namespace shardkeep {
namespace {

bool has_name(const Names& sorted, const char* name) {
  return std::binary_search(sorted.begin(), sorted.end(), name);
}

bool is_unsettled(Catalog& catalog, const Path& directory, const Names& names) {
  if (has_name(names, kTombstoneName)) return true;
  if (!has_name(names, kManifestName)) return false;
  const std::optional<Listing> listing = catalog.look_at(directory);
  if (listing && listing->problem && listing->problem->code() == SK_ERROR_IO) {
    throw Error(*listing->problem);
  }
  if (!listing || listing->problem) return false;
  return std::any_of(names.begin(), names.end(), [&](const std::string& name) {
    return is_pending_name(name) ||
           (is_data_file_name(name) && name.find(listing->id) == std::string::npos);
  });
}

void clear_directory(FileSystem& files, Catalog& catalog, const Path& directory,
                     const DeadJob& dead) {
  Names names = files.list(directory);
  if (std::ranges::any_of(names, is_scratch_name)) {
    clear_abandoned(files, directory, dead);
    names = files.list(directory);
  }
  // A lock that is still there is held by a live job, which settles the directory itself.
  if (has_name(names, kCommitLockName) && files.status(directory / kCommitLockName)) return;
  if (!is_unsettled(catalog, directory, names)) return;
  const bool was_pruned = files.status(directory / kTombstoneName).value_or(FileStatus()).size > 0;
  {
    const CommitLock lock(files, directory);
    settle(files, directory);
  }
  if (was_pruned) remove_if_empty(files, directory);
}

// Any other may be a dataset with a million files, or one that we may not read.
bool may_be_ours(FileSystem& files, const Path& directory) {
  const std::string name = directory.filename();
  if (is_reserved_name(name)) return false;
  if (is_numbered_name(name)) return is_real_directory(files.status(directory));
  try {
    return is_real_directory(files.status(directory)) &&
           (files.status(directory / kManifestName) || files.status(directory / kTombstoneName));
  } catch (const Error&) {
    return false;
  }
}

}  // namespace

void clear_leftovers(FileSystem& files, Catalog& catalog, const Path& run, const DeadJob& dead) {
  FirstFailure failure;
  failure.attempt([&] { clear_directory(files, catalog, run, dead); });
  for (const std::string& name : files.list(run)) {
    failure.attempt([&] {
      if (may_be_ours(files, run / name)) clear_directory(files, catalog, run / name, dead);
    });
  }
  failure.raise();
}

}  // namespace shardkeep
