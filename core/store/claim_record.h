// The file by which a live job holds a run's directory, and tells how it is doing.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "base/json.h"
#include "io/files.h"

namespace shardkeep {

inline constexpr const char* kClaimName = "_shardkeep-job.json";
inline constexpr std::uint64_t kMaxClaimBytes = 64 << 20;
// By its clock and ours, a job that has been silent for this long is taken for dead.
inline constexpr double kDownSeconds = 60;
// In a bucket each beat is billed, and may be kept as a version.
inline constexpr double kBucketBeatSeconds = 4;

// NOLINTBEGIN(bugprone-exception-escape): making a null Json throws nothing
struct Claimant {
  std::string host;
  std::int64_t process = 0;
  bool is_alive = false;
  double silent_seconds = 0;  // by its clock and ours
  Json status;
};

struct ClaimRecord {
  Claimant claimant;
  bool is_in_bucket = false;
  bool is_of_this_kernel = false;  // and held by a lock, if the file system has any
  std::string identity;
  std::string directory;
};
// NOLINTEND(bugprone-exception-escape)

// Of this process.
std::string encode_claim(const Path& directory, bool is_in_bucket, std::int64_t beat, Json status);
// Nothing for one that is being written, or that a crash has torn.
std::optional<ClaimRecord> decode_claim(const std::string& text);

[[noreturn]] void refuse_claim(const Path& directory, const std::optional<ClaimRecord>& holder);

double unix_seconds();

}  // namespace shardkeep
