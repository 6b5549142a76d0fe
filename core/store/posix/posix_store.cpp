#include "store/posix/posix_store.h"

#include <thread>

#include "io/mounts.h"
#include "store/posix/bundle_save.h"
#include "store/posix/claim.h"
#include "store/posix/commit.h"
#include "store/posix/leftovers.h"
#include "store/posix/removal.h"

namespace shardkeep {
namespace {

class StagedSave final : public Transaction {
 public:
  StagedSave(FileSystem& files, const Path& target, const std::string& id)
      : files_(files), staging_(files, target, id) {}

  const Path& target() const override { return staging_.target(); }
  FileSet files() const override { return {staging_.path(), staging_.id()}; }
  Path make_draft() override {
    // With no sync, since the commit makes durable what it takes from there.
    files_.create_directory(staging_.draft().parent_path());
    files_.create_directory(staging_.draft());
    return staging_.draft();
  }
  void commit(Manifest& manifest, bool adds) override {
    may_have_a_copy_ =
        is_numbered_name(target().filename().string()) && !files_.status(target() / kManifestName);
    shardkeep::commit(files_, staging_, manifest, adds);
  }
  bool has_committed() override {
    return staging_.is_published() || find_commit(files_, target(), staging_.id());
  }
  void remove_replaced(const Manifest& manifest) override {
    if (staging_.is_merged() && !may_have_a_copy_)
      remove_superseded_files(files_, target(), manifest);
  }

 private:
  FileSystem& files_;
  Staging staging_;
  bool may_have_a_copy_ = false;  // on its way in, whose manifest comes last
};

}  // namespace

std::unique_ptr<Transaction> PosixStore::begin_as(const Path& target, const std::string& id) {
  return std::make_unique<StagedSave>(files_, target, id);
}

std::unique_ptr<Transaction> PosixStore::begin_bundle(const Path& target) {
  return std::make_unique<BundleSave>(files_, target, files_, target.parent_path());
}

bool PosixStore::revoke(const FileSet& uncommitted) {
  revoke_scratch(files_, uncommitted.directory);
  return true;
}

void PosixStore::make_durable(const Path& checkpoint) {
  files_.sync_directory(checkpoint);
  files_.sync_directory(checkpoint.parent_path());
}

// A reader that may not write there can still wait for a live job to finish its own commit.
void PosixStore::complete(const Listing& checkpoint) {
  constexpr std::chrono::milliseconds kPause{10};
  constexpr std::chrono::seconds kPatience{5};
  try {
    complete_commit(files_, checkpoint);
  } catch (const Error&) {
    const Path pending = checkpoint.path / pending_name(checkpoint.id);
    const auto deadline = std::chrono::steady_clock::now() + kPatience;
    while (files_.status(pending) && files_.status(checkpoint.path / kCommitLockName) &&
           std::chrono::steady_clock::now() < deadline) {
      std::this_thread::sleep_for(kPause);
    }
    if (files_.status(pending)) throw;
  }
}

void PosixStore::remove(const Listing& checkpoint, bool takes_foreign_files) {
  remove_checkpoint(files_, checkpoint, takes_foreign_files);
}

void PosixStore::move(const Path& checkpoint, const Path& unused_path) {
  files_.rename(checkpoint, unused_path);
}

std::unique_ptr<Claim> PosixStore::claim(const Path& run) {
  return std::make_unique<ClaimFile>(run);
}

std::optional<Claimant> PosixStore::find_claimant(const Path& run) {
  return shardkeep::find_claimant(run);
}

void PosixStore::clear_leftovers(Catalog& catalog, const Path& run, const DeadJob& dead) {
  shardkeep::clear_leftovers(files_, catalog, run, dead);
}

// Where an open file does not outlast its removal, as on NFS, it gets a second name.
Store::Anchors PosixStore::anchor(const Path& checkpoint, std::span<InputFile* const> inputs) {
  std::shared_ptr<Scratch> links;
  try {
    int number = 0;
    for (InputFile* input : inputs) {
      if (input->outlasts_removal()) continue;
      if (!links) links = std::make_shared<Scratch>(files_, checkpoint.parent_path());
      if (!input->link(links->path() / std::to_string(number++))) return std::nullopt;
    }
  } catch (const Error&) {
    return std::nullopt;
  }
  return links;
}

std::optional<std::string> PosixStore::find_write_back(const Path& run) {
  return find_write_back_mount(run);
}

}  // namespace shardkeep
