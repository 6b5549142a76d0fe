#include "tier/local_tier.h"

#include <unistd.h>

#include "base/checksum.h"
#include "io/file_copy.h"
#include "store/posix/attachments.h"

namespace shardkeep {
namespace {

constexpr const char* kDrainedName = "drained";
constexpr const char* kKeptName = "_shardkeep-kept";
// A job has ended there with all delivered, and none has come since.
constexpr const char* kRetiredName = "retired";
constexpr const char* kStagedName = "_shardkeep-new";

// Several users may share /dev/shm, and several runs a host.
std::string users_prefix() { return fmt::format("shardkeep-{}-", ::geteuid()); }

std::string folder_name(const Path& run) {
  Checksum sum;
  sum.add(run.native());
  return fmt::format("{}{:016x}", users_prefix(), sum.value());
}

void replace_file(const Path& path, std::string_view content) {
  FileSystem& files = posix_file_system();
  const Path staged = path.parent_path() / kStagedName;
  files.remove(staged);
  write_whole_file(files, staged, content);
  files.rename(staged, path);
  files.sync_directory(path.parent_path());
}

// Of all who try, one succeeds.
bool take_retired(const Path& folder) { return ::unlink((folder / kRetiredName).c_str()) == 0; }

void remove_retired_runs(const Path& local_dir) {
  FileSystem& files = posix_file_system();
  for (const std::string& name : files.list(local_dir)) {
    if (name.starts_with(users_prefix()) && take_retired(local_dir / name)) {
      files.remove(local_dir / name);
    }
  }
}

}  // namespace

LocalTier::LocalTier(const Path& local_dir, const Path& run, int rank)
    : folder_(local_dir / folder_name(run)), spares_(folder_, rank) {
  take_retired(folder_);
}

void LocalTier::retire() const {
  FirstFailure another_rank_of_the_host_has;
  another_rank_of_the_host_has.attempt(
      [&] { write_whole_file(posix_file_system(), folder_ / kRetiredName, ""); });
}

void LocalTier::check_access() const {
  const Path given = folder_.parent_path();
  std::error_code failure;
  std::filesystem::create_directories(given, failure);
  if (!failure && ::access(given.c_str(), W_OK | X_OK) == 0) return;
  throw Error(
      SK_ERROR_CONFIG,
      "checkpoint.local_dir is {}, which is no folder that this job may write in; name another",
      given.string());
}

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

// They go before the first write, or there might never be room for it.
Files& LocalTier::begin(const FileSet& copy) {
  FileSystem& files = posix_file_system();
  std::unique_lock lock(mutex_);
  const bool is_first = !std::exchange(last_begun_, copy.id);
  Names left = is_first ? files.list(folder_) : Names();
  // What an earlier job drained says nothing of this one's copies, unless it goes on from its own.
  std::erase_if(left, [&](const std::string& name) {
    return (name == kDrainedName && newest_) || name == kStagedName || name == copy.id ||
           committed_.contains(name);
  });
  lock.unlock();
  FirstFailure all_ranks_of_the_host_try;
  if (is_first)
    all_ranks_of_the_host_try.attempt([&] { remove_retired_runs(folder_.parent_path()); });
  for (const std::string& name : left) {
    all_ranks_of_the_host_try.attempt([&] { files.remove(folder_ / name); });
  }
  create_directories(files, copy.directory);
  return spares_;
}

bool LocalTier::has_begun() const {
  const std::lock_guard lock(mutex_);
  return last_begun_.has_value();
}

bool LocalTier::must_be_drained(const FileSet& copy) const {
  return posix_file_system().status(folder_ / copy.id / kKeptName).has_value();
}

// The draft stays as it is, for the drain.
void LocalTier::commit(const FileSet& copy, Manifest& manifest, bool must_be_drained) const {
  FileSystem& files = posix_file_system();
  if (must_be_drained) replace_file(folder_ / copy.id / kKeptName, "");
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

void LocalTier::note_committed(const FileSet& copy) {
  std::unique_lock lock(mutex_);
  committed_.emplace(copy.id, copy.id == last_begun_);
  const std::optional<FileSet> before = std::exchange(newest_, copy);
  if (std::exchange(is_newest_released_, false) && before && before->id != copy.id) {
    remove(*before, std::move(lock));
  }
}

void LocalTier::release(const FileSet& copy) {
  std::unique_lock lock(mutex_);
  if (!newest_ || newest_->id != copy.id) return remove(copy, std::move(lock));
  is_newest_released_ = true;
}

// The last rank of the host to take its files removes the rest. What stays goes with the next job's
// first save.
void LocalTier::remove(const FileSet& copy, std::unique_lock<std::mutex> lock) {
  const auto known = committed_.extract(copy.id);
  lock.unlock();
  FirstFailure ignored;
  bool is_in_use = false;
  if (known && known.mapped())
    ignored.attempt([&] { is_in_use = spares_.take_from(copy.directory); });
  if (!is_in_use) ignored.attempt([&] { posix_file_system().remove(folder_ / copy.id); });
}

std::optional<FileSet> LocalTier::newest() const {
  const std::lock_guard lock(mutex_);
  return newest_;
}

void LocalTier::note_delivered(const FileSet& copy) {
  const std::lock_guard lock(mutex_);
  delivered_id_ = copy.id;
}

std::optional<FileSet> LocalTier::undelivered() const {
  const std::lock_guard lock(mutex_);
  return newest_ && newest_->id != delivered_id_ ? newest_ : std::nullopt;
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
