#include "store/posix/attachments.h"

#include <algorithm>
#include <set>

#include "base/error.h"
#include "format/file_check.h"

namespace shardkeep {
namespace {

class PathSet {
 public:
  explicit PathSet(const Names& paths) : paths_(paths.begin(), paths.end()) {}

  bool has(const std::string& path) const { return paths_.contains(path); }
  bool leads_through(const std::string& directory) const {
    const auto first = paths_.lower_bound(directory + '/');
    return has(directory) || (first != paths_.end() && first->starts_with(directory + '/'));
  }

 private:
  std::set<std::string> paths_;
};

Attachment seal_file(FileSystem& files, const Path& tree, const std::string& path,
                     const std::optional<FileStatus>& status) {
  if (!status || status->is_link) return {path};
  const auto input = open_if_regular(files, tree / path, *status);
  if (!input) return {path};
  files.sync_file(tree / path);
  return {path, input->size(), checksum_of(*input)};
}

void seal_directory(FileSystem& files, const Path& tree, const Path& within,
                    std::vector<Attachment>& attached) {
  const Names names = files.list(tree / within);
  if (names.empty() && !within.empty()) attached.push_back({within});
  for (const std::string& name : names) {
    const std::string path = within / name;
    if (!is_attachment_path(path)) {
      throw Error(SK_ERROR_CALL,
                  "the script wrote '{}' in the checkpoint's folder, {}; choose another name", path,
                  is_reserved_name(path) ? "a name that the checkpoint needs for itself"
                                         : "a path that is too long or too deep");
    }
    const std::optional<FileStatus> status = files.status(tree / path);
    if (is_real_directory(status)) {
      seal_directory(files, tree, path, attached);
    } else {
      attached.push_back(seal_file(files, tree, path, status));
    }
  }
  files.sync_directory(tree / within);
}

void remove_listed(FileSystem& files, const Path& root, const Path& within, const PathSet& listed) {
  for (const std::string& name : files.list(root / within)) {
    const Path path = within / name;
    if (!listed.leads_through(path)) continue;
    if (!is_real_directory(files.status(root / path))) {
      if (listed.has(path)) files.remove(root / path);
      continue;
    }
    remove_listed(files, root, path, listed);
    if (files.list(root / path).empty()) {
      files.remove(root / path);
    } else {
      files.sync_directory(root / path);
    }
  }
}

bool has_unlisted(FileSystem& files, const Path& root, const Path& within, const PathSet& listed) {
  const Names names = files.list(root / within);
  return std::any_of(names.begin(), names.end(), [&](const std::string& name) {
    const Path path = within / name;
    if (!listed.leads_through(path)) return true;
    return is_real_directory(files.status(root / path)) ? has_unlisted(files, root, path, listed)
                                                        : !listed.has(path);
  });
}

}  // namespace

std::vector<Attachment> seal_attachments(FileSystem& files, const Path& tree) {
  std::vector<Attachment> attached;
  seal_directory(files, tree, "", attached);
  return attached;
}

Names paths_of(const std::vector<Attachment>& attached) {
  Names paths;
  for (const Attachment& file : attached) paths.push_back(file.path);
  return paths;
}

void check_fit(FileSystem& files, const Path& tree, const Path& directory) {
  // A link that leads nowhere has no status.
  const Names taken = files.list(directory);
  for (const std::string& name : files.list(tree)) {
    if (!std::binary_search(taken.begin(), taken.end(), name)) continue;
    const bool is_directory = is_real_directory(files.status(tree / name));
    if (is_directory != is_real_directory(files.status(directory / name))) {
      throw Error(
          SK_ERROR_CALL,
          "the save has a {} of the same name as {}, which is of another kind; move that away",
          is_directory ? "directory" : "file", (directory / name).string());
    }
    if (is_directory) check_fit(files, tree / name, directory / name);
  }
}

void move_tree(FileSystem& files, const Path& tree, const Path& directory) {
  for (const std::string& name : files.list(tree)) {
    if (is_real_directory(files.status(directory / name)) &&
        is_real_directory(files.status(tree / name))) {
      move_tree(files, tree / name, directory / name);
    } else {
      files.rename(tree / name, directory / name);
    }
  }
  files.sync_directory(directory);
  files.remove(tree);
}

void remove_attachments(FileSystem& files, const Path& directory, const Names& paths) {
  if (!paths.empty()) remove_listed(files, directory, "", PathSet(paths));
}

bool has_foreign_files(FileSystem& files, const Path& checkpoint, const Manifest& manifest) {
  Names paths = paths_of(manifest.attached);
  for (const FileRecord& file : manifest.files) paths.push_back(file.name);
  paths.insert(paths.end(), {kManifestName, kReadmeName});
  return has_unlisted(files, checkpoint, "", PathSet(paths));
}

}  // namespace shardkeep
