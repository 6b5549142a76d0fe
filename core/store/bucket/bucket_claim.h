// A claim with no lock: a record that its job rewrites, on the condition that it is still its own.
#pragma once

#include <chrono>

#include "store/store.h"

namespace shardkeep {

class BucketClaim final : public Claim {
 public:
  // Throws as Store::claim.
  BucketClaim(Bucket& bucket, Path directory);
  ~BucketClaim() override;
  BucketClaim(const BucketClaim&) = delete;
  BucketClaim& operator=(const BucketClaim&) = delete;

  const Path& directory() const override { return directory_; }
  bool is_intact() const override;
  const DeadJob& predecessor() const override { return predecessor_; }
  void beat(Json status) noexcept override;

 private:
  bool write(Json status);

  Bucket& bucket_;
  const Path directory_;
  const Path path_;
  const bool made_directory_;
  std::optional<Bucket::Record> record_;
  DeadJob predecessor_;
  std::int64_t beats_ = 0;
  std::chrono::steady_clock::time_point next_beat_;
};

// As Store::find_claimant.
std::optional<Claimant> find_claimant_in(Bucket& bucket, const Path& directory);

}  // namespace shardkeep
