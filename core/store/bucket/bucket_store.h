// Checkpoints in a bucket, laid out as in a folder, so that any tool can copy them between the two.
#pragma once

#include <mutex>
#include <set>

#include "store/bucket/marker.h"

namespace shardkeep {

class BucketStore final : public Store {
 public:
  explicit BucketStore(Bucket& bucket) : bucket_(bucket) {}

  Files& files() override { return bucket_; }
  void check_path(const Path&) override {}
  Bucket* bucket_at(const Path&) override { return &bucket_; }

  std::unique_ptr<Transaction> begin_as(const Path& target, const std::string& id) override;
  std::unique_ptr<Transaction> begin_bundle(const Path& target) override;
  bool revoke(const FileSet& uncommitted) override;
  void make_durable(const Path&) override {}
  // With no lock, a reader could put old files over those of a newer save. It finds them anyway.
  void complete(const Listing&) override {}

  void remove(const Listing& checkpoint, bool takes_foreign_files) override;
  void move(const Path& checkpoint, const Path& unused_path) override;

  std::unique_ptr<Claim> claim(const Path& run) override;
  std::optional<Claimant> find_claimant(const Path& run) override;
  void clear_leftovers(Catalog& catalog, const Path& run, const DeadJob& dead) override;

  std::unique_ptr<Files> snapshot(const Path& checkpoint, bool with_folders) override;
  std::shared_ptr<void> lease(const Path& checkpoint) override;

 private:
  void remove_now(const Listing& checkpoint, bool takes_foreign_files);
  bool is_first_in(const Path& run);

  Bucket& bucket_;
  Unsettled unsettled_;
  std::mutex mutex_;
  std::set<Path> cleared_;
};

}  // namespace shardkeep
