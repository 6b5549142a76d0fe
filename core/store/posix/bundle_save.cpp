#include "store/posix/bundle_save.h"

#include "format/bundle.h"
#include "io/url.h"
#include "staging/staging.h"

namespace shardkeep {
namespace {

const Path& prepare_for_bundle(Files& stored, const Path& target, FileSystem& local,
                               const Path& parent) {
  // In a bucket an object and a prefix may have one name.
  if (!is_url(target) && stored.status(target).value_or(FileStatus()).is_directory) {
    throw Error(SK_ERROR_CALL,
                "{} is a directory, which a checkpoint in one file does not replace; remove it, or "
                "use another path",
                target.string());
  }
  create_directories(local, parent);
  return parent;
}

}  // namespace

BundleSave::BundleSave(Files& stored, Path target, FileSystem& local, const Path& parent)
    : stored_(stored),
      target_(std::move(target)),
      local_(local),
      scratch_(local, prepare_for_bundle(stored, target_, local, parent)) {}

Path BundleSave::make_draft() {
  local_.create_directory(draft().parent_path());
  local_.create_directory(draft());
  return draft();
}

void BundleSave::commit(Manifest& manifest, bool /*adds*/) {
  if (!local_.list(draft()).empty() || local_.list(draft().parent_path()).size() > 1) {
    throw Error(SK_ERROR_CALL,
                "a hook has written files, which a checkpoint in one file cannot hold; save a "
                "folder, or write them elsewhere");
  }
  const std::optional<Listing> old =
      Catalog(stored_).look_at(target_, {.finds_lost_manifests = false});
  if (old) inherit(Manifest{*old}, manifest, false);
  const Path staged = scratch_.path() / kStagedBundleName;
  if (is_url(target_)) add_sums_to_bundle(local_, staged, manifest);
  finish_bundle(local_, staged, manifest);
  publish(staged);
}

bool BundleSave::has_committed() {
  return find_commit(stored_, target_, scratch_.id()).has_value();
}

void BundleSave::publish(const Path& staged) {
  local_.rename(staged, target_);  // the commit point
  make_way_durable(local_, target_);
}

}  // namespace shardkeep
