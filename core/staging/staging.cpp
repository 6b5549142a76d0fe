#include "staging/staging.h"

#include "base/error.h"

namespace shardkeep {
namespace {

Path staging_parent(FileSystem& files, const Path& target) {
  Path parent = files.status(target) ? target : target.parent_path();
  create_directories(files, parent);
  if (parent == target) try_to_clear_abandoned(files, target.parent_path());
  return parent;
}

void make_published_durable(FileSystem& files, const Path& directory) {
  try {
    files.sync_directory(directory);
  } catch (const Error& error) {
    throw error.within("its files, which are in place, may not outlast a crash");
  }
}

}  // namespace

Staging::Staging(FileSystem& files, Path target, std::string id)
    : files_(files),
      target_(std::move(target)),
      scratch_(files, staging_parent(files, target_), std::move(id)) {}

Path Staging::draft() const { return path() / kDraftParent / target_.filename(); }

void Staging::discard_draft(FileSystem& files, const Path& draft) noexcept {
  try {
    files.remove(draft.parent_path().parent_path());
  } catch (...) {
    return;  // the save's own failure says more
  }
}

bool Staging::publish_as_new(const std::string& record) {
  if (files_.status(target_)) return false;
  const Names attached = files_.list(draft());
  for (const std::string& name : attached) files_.rename(draft() / name, path() / name);
  files_.remove(path() / kDraftParent);
  files_.sync_directory(path());
  try {
    rename_with_record(path(), target_, record);  // the commit point
  } catch (const Error&) {
    if (!files_.status(target_) || !files_.status(path())) throw;
    // The script has made the directory, for files of its own, just now.
    if (!attached.empty()) create_directories(files_, draft());
    for (const std::string& name : attached) files_.rename(path() / name, draft() / name);
    if (!attached.empty()) files_.sync_directory(draft());
    return false;
  }
  make_way_durable(files_, target_);
  return true;
}

void Staging::lock_target() { target_lock_.emplace(files_, target_); }

void Staging::publish_into_target(const Names& others, const std::string& record) {
  Names added;
  try {
    for (const std::string& name : others) {
      if (!files_.status(target_ / name)) added.push_back(name);
      files_.rename(path() / name, target_ / name);
    }
    files_.sync_directory(target_);
    rename_with_record(path() / record, target_ / record, record);  // the commit point
  } catch (const Error&) {
    if (files_.status(path() / record)) {
      for (const std::string& name : added) files_.remove(target_ / name);
    }
    throw;
  }
  make_published_durable(files_, target_);
  make_way_durable(files_, target_);
}

// A network file system can report a failure for a rename that it made.
void Staging::rename_with_record(const Path& from, const Path& to, const std::string& record) {
  const std::optional<FileStatus> staged = files_.status(path() / record);
  try {
    files_.rename(from, to);
  } catch (const Error&) {
    const std::optional<FileStatus> published = files_.status(target_ / record);
    if (!staged || !published || published->inode != staged->inode || files_.status(from)) throw;
  }
  is_published_ = true;
}

void make_way_durable(FileSystem& files, const Path& target) {
  make_published_durable(files, target.parent_path());
  for (Path below = target.parent_path(); below.has_relative_path() && below.has_parent_path();) {
    below = below.parent_path();
    try {
      files.sync_directory(below);
    } catch (const Error&) {
      continue;  // it is the system's, or another user's
    }
  }
}

}  // namespace shardkeep
