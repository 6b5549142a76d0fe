// The save of a checkpoint that is one object. That has one writer, so the ranks put it together in
// rank 0's temporary directory.
#pragma once

#include "store/posix/bundle_save.h"

namespace shardkeep {

class BundleUpload final : public BundleSave {
 public:
  BundleUpload(Bucket& bucket, const Path& target)
      : BundleSave(bucket, target, posix_file_system(), std::filesystem::temp_directory_path()),
        bucket_(bucket) {}

  bool has_committed() override;
  bool may_yet_commit() const override { return is_in_doubt_; }

 private:
  void publish(const Path& staged) override;

  Bucket& bucket_;
  bool is_in_doubt_ = false;
};

}  // namespace shardkeep
