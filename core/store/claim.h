// The file by which a live job holds a run's directory, and tells how it is doing. It is no part of
// any checkpoint and is never synced, so it does not go through FileSystem.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/json.h"
#include "io/file_system.h"
#include "store/scratch.h"

namespace shardkeep {

inline constexpr const char* kClaimName = "_shardkeep-job.json";

// A claim is rewritten this often. Where no lock tells, that is how others know that its job lives.
inline constexpr double kClaimBeatSeconds = 1;

// For one thread at a time. Claims of one process do not exclude each other, and a forked worker
// that outlives its rank holds none.
class Claim {
 public:
  // Makes the directory if need be. Throws an Error with SK_ERROR_CALL if another live job has it,
  // and with SK_ERROR_IO if it cannot be written in.
  explicit Claim(Path directory);
  // Also removes the directories that it made, if they are empty.
  ~Claim();
  Claim(const Claim&) = delete;
  Claim& operator=(const Claim&) = delete;

  const Path& directory() const { return directory_; }
  // False once the script has removed the file.
  bool is_intact() const;
  // The job that died with the claim, if one did.
  const DeadJob& predecessor() const { return predecessor_; }

  // Never fails: a full disk is for saves to report.
  void beat(Json status) noexcept;

 private:
  // False if another try is needed, as after it has removed a dead job's file.
  bool try_to_take();
  void remove_file() const;

  const Path directory_;
  const Path path_;
  std::vector<Path> made_;  // innermost first
  int file_ = -1;
  bool has_lock_ = false;
  DeadJob predecessor_;
  std::int64_t beats_ = 0;
};

struct Claimant {
  std::string host;
  std::int64_t process = 0;
  bool is_alive = false;
  double silent_seconds = 0;  // by its clock and ours
  Json status;
};

// Nothing if no job has claimed the directory. Takes a few seconds if only waiting can tell whether
// the job lives. Not for a process that holds the claim, which would lose its lock.
std::optional<Claimant> find_claimant(const Path& directory);

}  // namespace shardkeep
