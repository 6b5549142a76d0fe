#include "store/commit.h"

#include <fmt/chrono.h>

#include <algorithm>
#include <ctime>
#include <set>

namespace shardkeep {

void commit(FileSystem& files, Catalog& catalog, Staging& staging, Manifest& manifest) {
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
  write_whole_file(files, staging.path() / kManifestName, encode_manifest(manifest));
  staging.publish(names, kManifestName);
}

void remove_superseded_files(FileSystem& files, const Path& checkpoint, const Manifest& manifest) {
  std::set<std::string> current;
  for (const FileRecord& file : manifest.files) current.insert(file.name);
  for (const std::string& name : files.list(checkpoint)) {
    if (is_data_file_name(name) && !current.contains(name)) files.remove(checkpoint / name);
  }
}

void prune(FileSystem& files, Catalog& catalog, const Path& saved, std::int64_t keep) {
  if (!is_numbered_name(saved.filename().string())) return;
  const Path directory = saved.parent_path();
  std::int64_t kept = 1;
  for (const Listing& listing : catalog.list(directory)) {
    const std::string name = listing.path.filename();
    if (listing.problem || listing.path == saved || !is_numbered_name(name)) continue;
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
