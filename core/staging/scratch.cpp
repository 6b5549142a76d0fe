#include "staging/scratch.h"

#include <algorithm>
#include <optional>
#include <set>
#include <thread>

#include "base/error.h"
#include "base/text.h"
#include "format/file_check.h"
#include "format/names.h"

namespace shardkeep {
namespace {

constexpr const char* kLockSuffix = ".lock";
constexpr std::chrono::hours kLongestSilence{1};
constexpr std::uint64_t kMaxLockBytes = 4096;

Path with_suffix(Path path, const char* suffix) { return path += suffix; }

Path scratch_path(const Path& parent, const std::string& id) {
  return parent / (std::string(kScratchPrefix) + id);
}

// A scratch directory, what is left of one, or a lock. Others have names with that prefix too.
bool is_clearable(const Path& name) {
  const std::string stem = name.stem();
  return name == kCommitLockName ||
         (is_scratch_name(stem) && is_id(stem.substr(kScratchPrefix.size())) &&
          (!name.has_extension() || name.extension() == kLockSuffix ||
           name.extension() == kDoomedSuffix));
}

void remove_scratch(FileSystem& files, const Path& path) {
  // Renamed first, so that a rank that is still writing cannot add to it meanwhile.
  const Path doomed = with_suffix(path, kDoomedSuffix);
  files.remove(doomed);
  revoke_scratch(files, path);
  files.remove(doomed);
  files.remove(with_suffix(path, kLockSuffix));
}

// What stays is no longer held, so a later job clears it.
template <typename Action>
void ignoring_failure(const Action& action) noexcept {
  try {
    action();
  } catch (...) {
    return;
  }
}

bool is_silent(FileSystem& files, const Path& path) {
  const std::optional<FileStatus> status = files.status(path);
  if (!status) return true;
  const auto since = std::chrono::system_clock::now().time_since_epoch() - kLongestSilence;
  if (status->modified_ns == 0 || std::chrono::nanoseconds(status->modified_ns) > since)
    return false;
  return !is_real_directory(status) || std::ranges::all_of(files.list(path), [&](const auto& name) {
    return is_silent(files, path / name);
  });
}

bool is_held_by(FileSystem& files, const Path& lock, const DeadJob& job) {
  return job && read_whole_file(files, lock, kMaxLockBytes) == *job && !files.is_locked(lock);
}

void clear_if_abandoned(FileSystem& files, const Path& path, const DeadJob& dead) {
  // A live directory's lock file is made before it and removed after it. A loss of power may keep
  // either without the other.
  const Path lock_path = with_suffix(path, kLockSuffix);
  const std::optional<FileStatus> status = files.status(lock_path);
  if (!status && lock_path.filename() == kCommitLockName) return;  // the next holder makes it anew
  std::unique_ptr<FileLock> lock;
  if (status && !status->is_link && !is_held_by(files, lock_path, dead)) {
    lock = files.take_abandoned_lock(lock_path);
    if (!lock &&
        (!is_silent(files, lock_path) || !is_silent(files, path) || files.is_locked(lock_path))) {
      return;
    }
  }
  // It may be a checkpoint that a pruning had only just renamed.
  files.sync_directory(path.parent_path());
  remove_scratch(files, path);
}

std::unique_ptr<FileLock> wait_for_lock(FileSystem& files, const Path& path,
                                        std::chrono::seconds patience) {
  constexpr std::chrono::milliseconds kPause{5};
  const auto deadline = std::chrono::steady_clock::now() + patience;
  std::optional<FileStatus> at_first;
  for (;; std::this_thread::sleep_for(kPause)) {
    if (std::unique_ptr<FileLock> lock = files.create_lock(path)) return lock;
    if (const std::unique_ptr<FileLock> abandoned = files.take_abandoned_lock(path)) {
      files.remove(path);
      continue;
    }
    if (!at_first) at_first = files.status(path.parent_path());
    if (std::chrono::steady_clock::now() < deadline) continue;
    // A live holder on another host would have changed some name in the directory by now.
    if (files.status(path.parent_path()) != at_first || files.is_locked(path)) break;
    files.remove(path);
    if (std::unique_ptr<FileLock> lock = files.create_lock(path)) return lock;
    break;
  }
  throw Error(SK_ERROR_IO,
              "another job has held {} for {} s. If that job or its host is dead, remove the file",
              path.string(), patience.count());
}

// One that leads nowhere is listed, but has no status.
bool is_symbolic_link(FileSystem& files, const Path& path) {
  if (const std::optional<FileStatus> status = files.status(path)) return status->is_link;
  const Names names = files.list(path.parent_path());
  return std::binary_search(names.begin(), names.end(), path.filename().string()) &&
         !files.status(path);
}

}  // namespace

Scratch::Scratch(FileSystem& files, const Path& parent, std::string id)
    : files_(files), id_(std::move(id)), path_(scratch_path(parent, id_)) {
  try_to_clear_abandoned(files, parent);
  try {
    lock_ = wait_for_lock(files, with_suffix(path_, kLockSuffix), kLockPatience);
    files.create_directory(path_);
  } catch (const Error&) {
    ignoring_failure([&] { remove_scratch(files_, path_); });
    throw;
  }
}

Scratch::~Scratch() {
  ignoring_failure([&] { remove_scratch(files_, path_); });
}

CommitLock::CommitLock(FileSystem& files, const Path& directory, std::chrono::seconds patience)
    : files_(files), path_(directory / kCommitLockName) {
  // Locking through a link would create a file wherever that leads.
  if (is_symbolic_link(files, path_)) files.remove(path_);
  lock_ = wait_for_lock(files, path_, patience);
}

CommitLock::~CommitLock() {
  ignoring_failure([&] { files_.remove(path_); });
}

void clear_abandoned(FileSystem& files, const Path& parent, const DeadJob& dead) {
  std::set<Path> stems;
  for (const std::string& name : files.list(parent)) {
    if (is_scratch_name(name) && is_clearable(name)) stems.insert(Path(name).stem());
  }
  FirstFailure failure;
  for (const Path& stem : stems) {
    failure.attempt([&] { clear_if_abandoned(files, parent / stem, dead); });
  }
  failure.raise();
}

void try_to_clear_abandoned(FileSystem& files, const Path& parent) {
  ignoring_failure([&] { clear_abandoned(files, parent); });
}

void revoke_scratch(FileSystem& files, const Path& path) {
  if (files.status(path)) files.rename(path, with_suffix(path, kDoomedSuffix));
}

}  // namespace shardkeep
