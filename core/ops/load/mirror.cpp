#include "ops/load/mirror.h"

#include <fnmatch.h>

#include "io/file_copy.h"

namespace shardkeep {
namespace {

std::unique_ptr<Scratch> make_scratch(const Path& checkpoint, bool is_beside) {
  const Path elsewhere = std::filesystem::temp_directory_path();
  try {
    return std::make_unique<Scratch>(posix_file_system(),
                                     is_beside ? checkpoint.parent_path() : elsewhere);
  } catch (const Error&) {
    return std::make_unique<Scratch>(posix_file_system(), elsewhere);
  }
}

}  // namespace

Mirror::Mirror(const Checkpoint& checkpoint, const std::string& needed, bool sees_original)
    : scratch_(make_scratch(checkpoint.path(), sees_original)),
      path_(scratch_->path() / checkpoint.path().filename()) {
  FileSystem& local = posix_file_system();
  Files& files = checkpoint.files();
  const auto add = [&](const std::string& place, const std::string& name) {
    const Path source = checkpoint.path() / place;
    if (!files.status(source)) return;
    create_directories(local, (path_ / name).parent_path());
    if (sees_original && files.open(source)->link(path_ / name)) return;
    copy_file(files, source, local, path_ / name);
  };
  add(kManifestName, kManifestName);
  for (const Attachment& one : checkpoint.manifest().attached) {
    if (one.is_regular() && ::fnmatch(needed.c_str(), one.path.c_str(), 0) == 0) {
      add(checkpoint.place_of(one), one.path);
    }
  }
  if (!sees_original) return;
  for (const std::string& name : files.list(checkpoint.path())) {
    std::error_code is_there_already;
    std::filesystem::create_symlink(checkpoint.path() / name, path_ / name, is_there_already);
  }
}

}  // namespace shardkeep
