#include "tier/local_tier.h"

#include <unistd.h>

#include "base/checksum.h"
#include "io/file_copy.h"
#include "store/posix/attachments.h"

namespace shardkeep {
namespace {

constexpr const char* kDrainedName = "drained";

// Several users may share /dev/shm, and several runs a host.
std::string folder_name(const Path& run) {
  Checksum sum;
  sum.add(run.native());
  return fmt::format("shardkeep-{}-{:016x}", ::geteuid(), sum.value());
}

void replace_file(const Path& path, std::string_view content) {
  FileSystem& files = posix_file_system();
  const Path staged = path.parent_path() / fmt::format("{}new", kScratchPrefix);
  files.remove(staged);
  write_whole_file(files, staged, content);
  files.rename(staged, path);
  files.sync_directory(path.parent_path());
}

}  // namespace

LocalTier::LocalTier(const Path& local_dir, const Path& run)
    : folder_(local_dir / folder_name(run)) {}

FileSet LocalTier::place_of(const std::string& name, const std::string& id) const {
  return {folder_ / id / name, id};
}

Path LocalTier::draft_of(const FileSet& copy) const {
  return folder_ / copy.id / kDraftParent / copy.directory.filename();
}

Path LocalTier::make_draft(const FileSet& copy) const {
  create_directories(posix_file_system(), draft_of(copy));
  return draft_of(copy);
}

// The draft stays as it is, for the drain.
void LocalTier::commit(const FileSet& copy, Manifest& manifest) const {
  FileSystem& files = posix_file_system();
  const Path draft = draft_of(copy);
  if (files.status(draft)) manifest.attached = seal_attachments(files, draft);
  for (const Attachment& file : manifest.attached) {
    if (!file.is_regular()) continue;
    const Path place = copy.directory / file.path;
    create_directories(files, place.parent_path());
    if (!files.open(draft / file.path)->link(place))
      copy_file(files, draft / file.path, files, place);
  }
  replace_file(copy.directory / kManifestName, encode_manifest(manifest));
}

std::vector<Path> LocalTier::note_committed(const FileSet& copy) {
  const std::lock_guard lock(mutex_);
  std::vector<Path> spent;
  if (!newest_) {
    for (const std::string& name : posix_file_system().list(folder_)) {
      if (is_id(name) && name != copy.id) spent.push_back(folder_ / name);
    }
  } else if (is_newest_released_) {
    spent.push_back(folder_ / newest_->id);
  }
  newest_ = copy;
  is_newest_released_ = false;
  return spent;
}

std::vector<Path> LocalTier::release(const std::string& id) {
  const std::lock_guard lock(mutex_);
  if (!newest_ || newest_->id != id) return {folder_ / id};
  is_newest_released_ = true;
  return {};
}

std::optional<FileSet> LocalTier::newest() const {
  const std::lock_guard lock(mutex_);
  return newest_;
}

bool LocalTier::is_milestone(std::int64_t step, std::int64_t every_steps) {
  const std::lock_guard lock(mutex_);
  const std::int64_t before = std::exchange(last_step_, step);
  return every_steps > 0 && step / every_steps != before / every_steps;
}

std::int64_t LocalTier::drained_clock() const {
  FileSystem& files = posix_file_system();
  const Path path = folder_ / kDrainedName;
  return files.status(path) ? std::atoll(read_whole_file(files, path, 32).c_str()) : 0;
}

void LocalTier::note_drained(std::int64_t clock) const {
  replace_file(folder_ / kDrainedName, std::to_string(clock));
}

}  // namespace shardkeep
