#include "store/bucket/bucket_save.h"

#include <set>

#include "base/thread.h"
#include "format/bundle.h"
#include "format/chunks.h"
#include "format/file_check.h"
#include "io/file_copy.h"
#include "io/url.h"
#include "store/bucket/lease.h"
#include "store/posix/attachments.h"

namespace shardkeep {
namespace {

constexpr int kCommitAttempts = 8;

void run_both(const std::function<void()>& one, const std::function<void()>& other) {
  share_out(std::vector{one, other}, 1, [](const auto& action) { action(); });
}

}  // namespace

BucketSave::BucketSave(Bucket& bucket, Unsettled& unsettled, FileSet files,
                       const std::function<void()>& meanwhile)
    : bucket_(bucket),
      unsettled_(unsettled),
      files_(std::move(files)),
      marker_(Marker::begin(files_, Marker::State::kWriting)) {
  if (is_url(target()) && Url(target()).key.empty()) {
    throw Error(SK_ERROR_CALL, "{} is a whole bucket; save to a folder in it", target().string());
  }
  std::packaged_task<void()> begin([this, meanwhile] {
    write_marker();
    meanwhile();
    bucket_.create_directory(target());
  });
  begun_ = begin.get_future();
  if (is_url(target())) {
    beginner_ = start_thread("shardkeep-begin", std::move(begin));
  } else {
    begin();
    begun_.get();
  }
}

BucketSave::~BucketSave() {
  if (beginner_.joinable()) beginner_.join();
  // Its manifest may still land, and would then need its files.
  if (is_in_doubt_) unsettled_.add(target().parent_path(), marker_, true);
  if (is_settled_ || is_in_doubt_) return;
  try {
    if (!is_committed_) marker_.state = Marker::State::kRevoked;
    settle(bucket_, target().parent_path(), marker_);
  } catch (...) {
    unsettled_.add(target().parent_path(), marker_, false);
  }
}

void BucketSave::write_marker() {
  stored_marker_ = bucket_.put_if(marker_path(files_), marker_.encode(), stored_marker_);
  if (stored_marker_) return;
  throw Error(SK_ERROR_IO, "another rank or job has given it up for dead; save again");
}

Path BucketSave::make_draft() {
  drafts_.emplace(posix_file_system(), std::filesystem::temp_directory_path());
  create_directories(posix_file_system(), draft());
  return draft();
}

// A bucket has no links, so one to a file is stored as that file.
void BucketSave::upload_attachments(Manifest& manifest) {
  FileSystem& local = posix_file_system();
  for (Attachment file : seal_attachments(local, draft())) {
    const Path source = draft() / file.path;
    if (!std::filesystem::is_regular_file(source)) continue;
    const auto input = local.open(source);
    if (!file.is_regular()) file = {file.path, input->size(), checksum_of(*input)};
    copy_content(*input, *bucket_.create(target() / pending_name(files_.id) / file.path));
    manifest.attached.push_back(std::move(file));
  }
  // What a hook wrote beside its folder is no part of the checkpoint, and goes beside that.
  const Path parent = draft().parent_path();
  for (const auto& entry : std::filesystem::recursive_directory_iterator(parent)) {
    if (!entry.is_regular_file() || is_within(entry.path(), draft())) continue;
    const Path place = target().parent_path() / entry.path().lexically_relative(parent);
    copy_content(*local.open(entry.path()), *bucket_.create(place));
  }
}

// So that a rank can fetch its own ranges of them.
void BucketSave::upload_sums_of_joint_files(Manifest& manifest) {
  for (JointFile& joint : manifest.joint) {
    if (joint.bytes > kMostSummedBytes) continue;
    FileRecord file{joint.path, joint.bytes};
    const ChunkSums sums = sum_chunks(*posix_file_system().open(draft() / file.name), 0, file);
    joint.chunks = data_file_name(files_.id, 0, fmt::format("sums{}", manifest.files.size()));
    const FileOfSums holder(joint.chunks, {{joint.path, encode_sums(sums)}});
    write_whole_file(bucket_, target() / joint.chunks, holder.content);
    manifest.files.push_back(holder.record);
  }
}

void BucketSave::check_sizes(const Manifest& manifest) {
  for (const FileRecord& file : manifest.files) {
    if (tree_.contains(file.name) && tree_.at(file.name).size == file.bytes) continue;
    // A mount's listing may be too old to have what other hosts wrote.
    const Path path = target() / file.name;
    if (bucket_.status(path) && bucket_.open(path)->size() == file.bytes) continue;
    throw Error(SK_ERROR_IO,
                "{} does not have the {} bytes that were written to it; check the file system, "
                "and save again",
                path.string(), file.bytes);
  }
}

// An id with a marker may be that of a live save. If that commits meanwhile, this one does not.
Names BucketSave::find_replaced(const std::optional<Manifest>& old) {
  std::set<std::string> ids;
  for (const auto& [path, status] : tree_) ids.insert(id_in(path.substr(0, path.find('/'))));
  std::erase_if(ids, [&](const std::string& id) {
    if (id.empty() || id == files_.id) return true;
    if ((old && old->id == id) || unsettled_.has(id)) return false;
    // With no manifest it may be a copy on its way in, whose own comes last.
    if (!old && is_numbered_name(target().filename().string())) return true;
    return bucket_.status(marker_path({target(), id})).has_value();
  });
  return {ids.begin(), ids.end()};
}

bool BucketSave::try_to_commit(Manifest& manifest, bool adds) {
  const Path path = target() / kManifestName;
  std::optional<Bucket::Record> before;
  run_both([&] { before = bucket_.get(path, kMaxManifestBytes); },
           [&] { tree_ = bucket_.list_tree(target()); });
  check_sizes(manifest);
  std::optional<Manifest> old;
  FirstFailure is_damaged;
  if (before) is_damaged.attempt([&] { old = decode_manifest(before->content); });
  if (old && adds) place_attachments(bucket_, target(), *old, tree_);
  if (old) inherit(*old, manifest, adds);
  std::string text = encode_manifest(manifest);

  marker_.state = Marker::State::kCommitting;
  marker_.replaced = find_replaced(old);
  run_both([&] { write_marker(); },
           [&] { write_whole_file(bucket_, target() / kReadmeName, kReadmeText); });
  is_in_doubt_ = is_url(path);
  is_committed_ = bucket_.put_if(path, std::move(text), before).has_value();  // the commit point
  is_in_doubt_ = false;
  return is_committed_;
}

// MinIO lists nothing below the name of an object, so readers would go on taking that.
void BucketSave::remove_file_of_its_name() {
  const std::string name = target().filename();
  if (!is_url(target()) || is_numbered_name(name)) return;
  const std::optional<FileStatus> status = bucket_.status(target());
  if (!status || status->is_directory) return;
  if (!may_name_a_bundle(name) && !is_bundle(bucket_, target(), *status)) return;
  bucket_.remove_file(target());
  tree_ = bucket_.list_tree(target());
}

void BucketSave::commit(Manifest& manifest, bool adds) {
  begun_.get();
  manifest.attached.clear();
  manifest.superseded.clear();
  if (drafts_) upload_attachments(manifest);
  if (is_url(target())) upload_sums_of_joint_files(manifest);
  const std::vector<Attachment> own = manifest.attached;
  for (int attempt = 1; !try_to_commit(manifest, adds); ++attempt) {
    if (attempt == kCommitAttempts) {
      throw Error(SK_ERROR_IO, "other jobs keep saving over {}; give each its own path",
                  target().string());
    }
    manifest.attached = own;
    manifest.superseded.clear();
  }
  remove_file_of_its_name();
  try {
    place_attachments(bucket_, target(), manifest, tree_);
  } catch (const Error& error) {
    throw error.within("some of its files are not in place until a job saves there");
  }
}

bool BucketSave::has_committed() {
  FirstFailure unreachable;
  if (!is_committed_) {
    unreachable.attempt(
        [&] { is_committed_ = find_commit(bucket_, target(), files_.id).has_value(); });
  }
  is_in_doubt_ = is_in_doubt_ && !is_committed_;
  return is_committed_;
}

void BucketSave::remove_replaced(const Manifest& /*manifest*/) {
  // The next save there, or the pruning, takes what a reader still has.
  if (!Lease::is_held(tree_)) remove_ids(bucket_, target(), marker_.replaced, tree_);
  // An upload is begun twice if the first answer is lost.
  run_both([&] { abort_uploads_of(bucket_, files_); },
           [&] { bucket_.remove_file(marker_path(files_)); });
  is_settled_ = true;
  FirstFailure is_for_the_next;
  is_for_the_next.attempt([&] { unsettled_.settle_beside(bucket_, target()); });
}

}  // namespace shardkeep
