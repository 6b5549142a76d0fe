#include "store/staging.h"

#include "base/error.h"
#include "store/attachments.h"
#include "store/manifest.h"

namespace shardkeep {
namespace {

constexpr std::string_view kPrefix = "_shardkeep-";
constexpr const char* kTargetLock = "_shardkeep-commit";
constexpr const char* kDraftParent = "_shardkeep-draft";
constexpr const char* kLockSuffix = ".lock";

Path with_suffix(Path path, const char* suffix) { return path += suffix; }

// If this fails the lock file stays, so a later job tries again.
void remove_scratch(FileSystem& files, const Path& path) noexcept {
  try {
    // Renamed first, so that a rank that is still writing cannot add to it meanwhile.
    const Path doomed = with_suffix(path, ".old");
    if (files.status(path)) files.rename(path, doomed);
    files.remove(doomed);
    files.remove(with_suffix(path, kLockSuffix));
  } catch (...) {
    return;
  }
}

void clear_abandoned(FileSystem& files, const Path& parent) {
  for (const std::string& name : files.list(parent)) {
    if (!is_scratch_name(name) || !name.ends_with(kLockSuffix)) continue;
    if (const auto lock = files.take_abandoned_lock(parent / name)) {
      remove_scratch(files, (parent / name).replace_extension());
    }
  }
}

Path staging_parent(FileSystem& files, const Path& target) {
  Path parent = files.status(target) ? target : target.parent_path();
  create_directories(files, parent);
  if (parent == target) clear_abandoned(files, target.parent_path());
  return parent;
}

}  // namespace

bool is_scratch_name(std::string_view name) { return name.starts_with(kPrefix); }

Scratch::Scratch(FileSystem& files, const Path& parent)
    : files_(files), id_(random_token(kIdDigits)), path_(parent / (std::string(kPrefix) + id_)) {
  clear_abandoned(files, parent);
  lock_ = files.create_lock(with_suffix(path_, kLockSuffix));
  try {
    files.create_directory(path_);
  } catch (const Error&) {
    remove_scratch(files_, path_);
    throw;
  }
}

Scratch::~Scratch() { remove_scratch(files_, path_); }

// Left behind by a crash, its file also tells that data files here were never committed.
CommitLock::CommitLock(FileSystem& files, const Path& directory)
    : files_(files),
      path_(directory / kTargetLock),
      lock_(files.create_lock(with_suffix(path_, kLockSuffix))) {}

CommitLock::~CommitLock() { remove_scratch(files_, path_); }

Staging::Staging(FileSystem& files, Path target)
    : files_(files), target_(std::move(target)), scratch_(files, staging_parent(files, target_)) {}

Path Staging::draft() const { return path() / kDraftParent / target_.filename(); }

void Staging::discard_draft(FileSystem& files, const Path& draft) noexcept {
  try {
    files.remove(draft.parent_path().parent_path());
  } catch (...) {
    return;  // the save's own failure says more
  }
}

void Staging::publish(const Names& others, const std::string& record) {
  if (files_.status(target_) || !rename_to_target()) move_into_target(others, record);
}

// False if the script has made the directory, for files of its own, just now.
bool Staging::rename_to_target() {
  const Names attached = files_.list(draft());
  for (const std::string& name : attached) files_.rename(draft() / name, path() / name);
  files_.remove(path() / kDraftParent);
  files_.sync_directory(path());
  try {
    files_.rename(path(), target_);  // the commit point
  } catch (const Error&) {
    if (!files_.status(target_)) throw;
    if (!attached.empty()) create_directories(files_, draft());
    for (const std::string& name : attached) files_.rename(path() / name, draft() / name);
    if (!attached.empty()) files_.sync_directory(draft());
    return false;
  }
  make_durable(target_.parent_path());
  return true;
}

void Staging::move_into_target(Names others, const std::string& record) {
  target_lock_.emplace(files_, target_);
  if (!files_.list(draft()).empty()) {
    others.push_back(pending_name(id()));
    files_.rename(draft(), path() / others.back());
  }
  Names added;
  try {
    for (const std::string& name : others) {
      if (!files_.status(target_ / name)) added.push_back(name);
      files_.rename(path() / name, target_ / name);
    }
    files_.sync_directory(target_);
    files_.rename(path() / record, target_ / record);  // the commit point
  } catch (const Error&) {
    // A network file system can report a failure for a rename that it made.
    if (files_.status(path() / record)) {
      for (const std::string& name : added) files_.remove(target_ / name);
    }
    throw;
  }
  make_durable(target_);
  // Whoever made the target may not have made its name durable.
  make_durable(target_.parent_path());
}

void Staging::make_durable(const Path& directory) {
  try {
    files_.sync_directory(directory);
  } catch (const Error& error) {
    throw error.within("its files are in place, but may not outlast a crash");
  }
}

}  // namespace shardkeep
