#include "store/attachments.h"

#include <set>

#include "base/error.h"
#include "store/manifest.h"
#include "store/staging.h"

namespace shardkeep {
namespace {

constexpr std::string_view kPendingSuffix = "-attached";

bool is_real_directory(const std::optional<FileStatus>& status) {
  return status && status->is_directory && !status->is_link;
}

void seal_directory(FileSystem& files, const Path& tree, const Path& within, Names& paths) {
  for (const std::string& name : files.list(tree / within)) {
    const Path path = within / name;
    const std::optional<FileStatus> status = files.status(tree / path);
    if (is_real_directory(status)) {
      seal_directory(files, tree, path, paths);
      continue;
    }
    if (status && !status->is_link) files.sync_file(tree / path);
    paths.push_back(path);
  }
  files.sync_directory(tree / within);
}

bool remove_listed(FileSystem& files, const Path& root, const Path& within,
                   const std::set<std::string>& paths) {
  bool removed = false;
  for (const std::string& name : files.list(root / within)) {
    const Path path = within / name;
    const bool goes =
        is_real_directory(files.status(root / path))
            ? remove_listed(files, root, path, paths) && files.list(root / path).empty()
            : paths.contains(path);
    if (goes) files.remove(root / path);
    removed = removed || goes;
  }
  return removed;
}

}  // namespace

Names seal_attachments(FileSystem& files, const Path& tree) {
  for (const std::string& name : files.list(tree)) {
    if (name != kManifestName && !is_data_file_name(name) && !is_scratch_name(name) &&
        !is_pending_name(name)) {
      continue;
    }
    throw Error(SK_ERROR_CALL, "a hook wrote '{}', a name that the checkpoint needs for itself",
                name);
  }
  Names paths;
  seal_directory(files, tree, "", paths);
  return paths;
}

std::string pending_name(std::string_view id) {
  return fmt::format("shardkeep-{}{}", id, kPendingSuffix);
}

bool is_pending_name(std::string_view name) {
  return name.size() == pending_name("").size() + kIdDigits && name.starts_with("shardkeep-") &&
         name.ends_with(kPendingSuffix);
}

void check_fit(FileSystem& files, const Path& tree, const Path& directory) {
  for (const std::string& name : files.list(tree)) {
    const std::optional<FileStatus> there = files.status(directory / name);
    if (!there) continue;
    const bool is_directory = is_real_directory(files.status(tree / name));
    if (is_directory != is_real_directory(there)) {
      throw Error(SK_ERROR_CALL,
                  "a hook wrote a {} in the place of {}, which is none; move that away",
                  is_directory ? "directory" : "file", (directory / name).string());
    }
    if (is_directory) check_fit(files, tree / name, directory / name);
  }
}

void move_tree(FileSystem& files, const Path& tree, const Path& directory) {
  for (const std::string& name : files.list(tree)) {
    if (is_real_directory(files.status(directory / name))) {
      move_tree(files, tree / name, directory / name);
    } else {
      files.rename(tree / name, directory / name);
    }
  }
  files.sync_directory(directory);
  files.remove(tree);
}

void remove_attachments(FileSystem& files, const Path& directory, const Names& paths) {
  if (!paths.empty()) remove_listed(files, directory, "", {paths.begin(), paths.end()});
}

}  // namespace shardkeep
