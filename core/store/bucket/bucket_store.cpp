#include "store/bucket/bucket_store.h"

#include "store/bucket/bucket_claim.h"
#include "store/bucket/bucket_save.h"
#include "store/bucket/bundle_upload.h"
#include "store/bucket/lease.h"
#include "store/posix/attachments.h"

namespace shardkeep {
namespace {

// Only for reading the files in one directory.
class ListedFiles final : public Files {
 public:
  ListedFiles(Bucket& bucket, const Path& directory, const Bucket::Tree& tree) : bucket_(bucket) {
    for (const auto& [name, status] : tree) {
      for (Path above = Path(name).parent_path(); !above.empty(); above = above.parent_path()) {
        statuses_[directory / above] = {.is_directory = true};
      }
      statuses_[directory / name] = status;
    }
  }

  std::optional<FileStatus> status(const Path& path) override {
    const auto found = statuses_.find(path);
    return found == statuses_.end() ? std::nullopt : std::optional(found->second);
  }
  std::unique_ptr<InputFile> open(const Path& path) override {
    const std::optional<FileStatus> found = status(path);
    return found ? bucket_.open_known(path, *found) : bucket_.open(path);
  }
  Names list(const Path& directory) override { return bucket_.list(directory); }
  std::unique_ptr<OutputFile> create(const Path& path) override { return bucket_.create(path); }
  void create_directory(const Path& path) override { bucket_.create_directory(path); }
  void remove(const Path& path) override { bucket_.remove(path); }
  void sync_file(const Path& path) override { bucket_.sync_file(path); }

 private:
  Bucket& bucket_;
  std::map<Path, FileStatus> statuses_;
};

}  // namespace

std::unique_ptr<Transaction> BucketStore::begin_as(const Path& target, const std::string& id) {
  // A job that saves under one name claims no directory, so nothing else would clear it.
  return std::make_unique<BucketSave>(bucket_, unsettled_, FileSet{target, id}, [this, target] {
    if (!is_first_in(target.parent_path())) return;
    FirstFailure is_for_the_next;
    is_for_the_next.attempt([&] { clear_markers(bucket_, target.parent_path(), std::nullopt); });
  });
}

std::unique_ptr<Transaction> BucketStore::begin_bundle(const Path& target) {
  return std::make_unique<BundleUpload>(bucket_, target);
}

bool BucketStore::is_first_in(const Path& run) {
  const std::lock_guard lock(mutex_);
  return cleared_.insert(run).second;
}

bool BucketStore::revoke(const FileSet& uncommitted) { return revoke_marker(bucket_, uncommitted); }

std::shared_ptr<void> BucketStore::lease(const Path& checkpoint) {
  std::shared_ptr<void> lease;
  FirstFailure may_only_read;
  may_only_read.attempt([&] { lease = std::make_shared<Lease>(bucket_, checkpoint); });
  return lease;
}

void BucketStore::remove(const Listing& checkpoint, bool takes_foreign_files) {
  const Bucket::Tree tree = bucket_.list_top(checkpoint.path);
  if (Lease::is_held(tree)) return;
  Lease::remove_expired(bucket_, checkpoint.path, tree);
  remove_now(checkpoint, takes_foreign_files);
}

void BucketStore::remove_now(const Listing& checkpoint, bool takes_foreign_files) {
  const Path& path = checkpoint.path;
  const Manifest manifest = read_manifest(bucket_, path);
  if (manifest.id != checkpoint.id) return;  // another has been saved or copied over it
  Marker marker = Marker::begin({path, manifest.id}, Marker::State::kRemoving);
  marker.attached = paths_of(manifest.attached);
  write_whole_file(bucket_, marker_path({path, manifest.id}), marker.encode());
  bucket_.remove_file(path / kManifestName);  // from here on it is absent
  if (takes_foreign_files) bucket_.remove(path);
  settle(bucket_, path.parent_path(), marker);
}

// A save may be writing beside its files, so it takes only those that the manifest lists.
void BucketStore::move(const Path& checkpoint, const Path& unused_path) {
  const Manifest manifest = read_manifest(bucket_, checkpoint);
  const Bucket::Tree tree = bucket_.list_tree(checkpoint);
  const Names attached = paths_of(manifest.attached);
  for (const auto& [path, status] : tree) {
    const bool is_own = id_in(path.substr(0, path.find('/'))) == manifest.id || path == kReadmeName;
    if (is_own || std::ranges::count(attached, path) > 0) {
      bucket_.copy(checkpoint / path, unused_path / path);
    }
  }
  bucket_.copy(checkpoint / kManifestName, unused_path / kManifestName);
  Listing moved;
  moved.path = checkpoint;
  moved.id = manifest.id;
  remove_now(moved, false);
}

std::unique_ptr<Claim> BucketStore::claim(const Path& run) {
  return std::make_unique<BucketClaim>(bucket_, run);
}

std::optional<Claimant> BucketStore::find_claimant(const Path& run) {
  return find_claimant_in(bucket_, run);
}

void BucketStore::clear_leftovers(Catalog& /*catalog*/, const Path& run, const DeadJob& dead) {
  is_first_in(run);
  clear_markers(bucket_, run, dead);
}

std::unique_ptr<Files> BucketStore::snapshot(const Path& checkpoint, bool with_folders) {
  return std::make_unique<ListedFiles>(
      bucket_, checkpoint,
      with_folders ? bucket_.list_tree(checkpoint) : bucket_.list_top(checkpoint));
}

}  // namespace shardkeep
