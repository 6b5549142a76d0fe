// Paths that name a place in a bucket: "s3://bucket/run".
#pragma once

#include <string>

#include "io/files.h"

namespace shardkeep {

// One slash after the scheme is enough, since Python's pathlib drops the second.
bool is_url(const Path& path);

struct Url {
  // Throws an Error with SK_ERROR_CALL if it is malformed.
  explicit Url(const Path& path);

  // Its one spelling, with no slash at the end.
  Path path() const { return key.empty() ? origin() : origin() + '/' + key; }
  std::string origin() const { return scheme + "://" + bucket; }

  std::string scheme;
  std::string bucket;
  std::string key;  // as it was typed: nothing in it is an escape
};

// Whether both are local, or in one bucket.
bool have_same_origin(const Path& one, const Path& other);

}  // namespace shardkeep
