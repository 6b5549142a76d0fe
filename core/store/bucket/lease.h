// An empty object in a checkpoint, by which a slow reader asks a live job to leave its files.
#pragma once

#include "bucket/bucket.h"

namespace shardkeep {

class Lease {
 public:
  // Throws if this reader may not write there.
  Lease(Bucket& bucket, const Path& checkpoint);
  ~Lease();
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;

  static bool is_held(const Bucket::Tree& checkpoint);
  // Of readers that have died.
  static void remove_expired(Bucket& bucket, const Path& checkpoint, const Bucket::Tree& tree);

 private:
  Bucket& bucket_;
  const Path path_;
};

}  // namespace shardkeep
