#include "ops/load/mirror.h"

#include <fnmatch.h>

#include "format/file_check.h"
#include "format/names.h"
#include "io/file_copy.h"

namespace shardkeep {
namespace {

// Beside the checkpoint only if hard links can be made there, so that no copy fills the run's disk.
std::unique_ptr<Scratch> make_scratch(const Checkpoint& checkpoint, bool sees_original) {
  std::unique_ptr<Scratch> beside;
  try {
    if (sees_original) {
      beside = std::make_unique<Scratch>(posix_file_system(), checkpoint.path().parent_path());
    }
  } catch (const Error&) {
    beside.reset();  // this reader may not write there
  }
  const Path manifest = checkpoint.path() / kManifestName;
  if (beside && checkpoint.files().open(manifest)->link(beside->path() / kScratchPrefix)) {
    return beside;
  }
  return std::make_unique<Scratch>(posix_file_system(), std::filesystem::temp_directory_path());
}

// To all that the mirror lacks: the data files, what the script has added, and the run's other
// files.
void lead_on(Files& files, const Path& original, const Path& mirror) {
  for (const std::string& name : files.list(original)) {
    if (name.starts_with(kScratchPrefix)) continue;
    std::error_code is_there;
    std::filesystem::create_symlink(original / name, mirror / name, is_there);
    if (is_there && std::filesystem::is_directory(mirror / name)) {
      lead_on(files, original / name, mirror / name);
    }
  }
}

}  // namespace

Mirror::Mirror(const Checkpoint& checkpoint, const std::string& needed, bool sees_original)
    : scratch_(make_scratch(checkpoint, sees_original)),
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
  if (sees_original) lead_on(files, checkpoint.path().parent_path(), scratch_->path());
}

void Mirror::verify(const Manifest& manifest) const {
  FileSystem& local = posix_file_system();
  for (const Attachment& one : manifest.attached) {
    if (!one.is_regular() || !local.status(path_ / one.path)) continue;
    if (const auto damage = find_damage(local, path_, {one.path, one.bytes, one.checksum})) {
      throw Error(SK_ERROR_DAMAGED, "{}", *damage);
    }
  }
}

}  // namespace shardkeep
