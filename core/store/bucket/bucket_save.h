// A save whose ranks write straight to its target, under names that have its id. It commits by one
// conditional write of the manifest.
#pragma once

#include <functional>
#include <future>
#include <thread>

#include "staging/scratch.h"
#include "store/bucket/marker.h"

namespace shardkeep {

class BucketSave final : public Transaction {
 public:
  // With a URL it makes no request on this thread, for which the trainer is waiting. It calls
  // `meanwhile` once it has begun.
  BucketSave(Bucket& bucket, Unsettled& unsettled, FileSet files,
             const std::function<void()>& meanwhile);
  ~BucketSave() override;
  BucketSave(const BucketSave&) = delete;
  BucketSave& operator=(const BucketSave&) = delete;

  const Path& target() const override { return files_.directory; }
  FileSet files() const override { return files_; }
  Path make_draft() override;
  void commit(Manifest& manifest, bool adds) override;
  bool has_committed() override;
  bool may_yet_commit() const override { return is_in_doubt_; }
  void remove_replaced(const Manifest& manifest) override;

 private:
  Path draft() const { return drafts_->path() / kDraftParent / target().filename(); }
  void write_marker();
  void upload_attachments(Manifest& manifest);
  void upload_sums_of_joint_files(Manifest& manifest);
  void check_sizes(const Manifest& manifest);
  Names find_replaced(const std::optional<Manifest>& old);
  bool try_to_commit(Manifest& manifest, bool adds);
  void remove_file_of_its_name();

  Bucket& bucket_;
  Unsettled& unsettled_;
  const FileSet files_;
  Marker marker_;
  std::optional<Bucket::Record> stored_marker_;
  std::shared_future<void> begun_;
  std::thread beginner_;
  std::optional<Scratch> drafts_;
  Bucket::Tree tree_;  // just before the commit
  bool is_in_doubt_ = false;
  bool is_committed_ = false;
  bool is_settled_ = false;
};

}  // namespace shardkeep
