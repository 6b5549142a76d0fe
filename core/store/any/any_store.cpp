#include "store/any/any_store.h"

namespace shardkeep {

Store& AnyStore::to_read(const Path& path) {
  if (is_url(path)) return at_urls_;
  return in_folders_;
}

Store& AnyStore::to_write(const Path& path) {
  const std::optional<BucketMount> mount = is_url(path) ? std::nullopt : find_bucket_mount(path);
  if (!mount) return to_read(path);
  return (mount->renames_files ? with_renames_ : without_renames_).store;
}

std::unique_ptr<Transaction> AnyStore::begin_bundle(const Path& target) {
  if (takes_bundle(target)) return to_write(target).begin_bundle(target);
  throw Error(SK_ERROR_CALL,
              "the mount of {} cannot rename a file, so a crash could leave a checkpoint in one "
              "file cut short; save a folder, or give the bucket's URL",
              target.string());
}

void AnyStore::check_path(const Path& path) {
  is_url(path) ? urls_.check_scheme(Url(path)) : check_local_path(path);
}

// A folder is made only by the first step, and says then what is wrong with it.
std::optional<std::string> AnyStore::check_access(const Path& run, bool writes) {
  if (!is_url(run)) return std::nullopt;
  urls_.status(run);
  if (!writes || urls_.honours_conditions(run)) return std::nullopt;
  return fmt::format(
      "the server of {} does not honour conditional writes. Each checkpoint is still whole or "
      "absent, but only if no two jobs save there at once, so see to that yourself",
      run.string());
}

void AnyStore::complete(const Listing& checkpoint) {
  const Path& path = checkpoint.path;
  if (is_url(path) || !local_.status(path / pending_name(checkpoint.id))) return;
  to_write(path).complete(checkpoint);
}

}  // namespace shardkeep
