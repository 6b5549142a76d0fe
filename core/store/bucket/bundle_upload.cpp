#include "store/bucket/bundle_upload.h"

#include "io/file_copy.h"

namespace shardkeep {

void BundleUpload::publish(const Path& staged) {
  const std::unique_ptr<InputFile> input = posix_file_system().open(staged);
  is_in_doubt_ = true;
  try {
    copy_content(*input, *bucket_.create_sized(target(), input->size()));  // up to the commit point
  } catch (const Error&) {
    FirstFailure says_less;
    says_less.attempt([&] { bucket_.abort_uploads(target()); });
    throw;
  }
  // Unless a folder has that name too, which readers take for as long as it has a manifest.
  if (!bucket_.status(target() / kManifestName)) return;
  bucket_.remove_file(target() / kManifestName);
  for (const auto& [name, status] : bucket_.list_top(target())) {
    if (is_reserved_name(name)) bucket_.remove_file(target() / name);
  }
}

bool BundleUpload::has_committed() {
  bool is_there = false;
  FirstFailure unreachable;
  unreachable.attempt([&] { is_there = BundleSave::has_committed(); });
  return is_there;
}

}  // namespace shardkeep
