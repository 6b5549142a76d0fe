// A claim in a folder. It is no part of any checkpoint and is never synced, so it does not go
// through FileSystem.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/json.h"
#include "io/file_system.h"
#include "staging/scratch.h"

namespace shardkeep {

class ClaimFile final : public Claim {
 public:
  // Makes the directory if need be. Throws as Store::claim.
  explicit ClaimFile(Path directory);
  // Also removes the directories that it made, if they are empty.
  ~ClaimFile() override;
  ClaimFile(const ClaimFile&) = delete;
  ClaimFile& operator=(const ClaimFile&) = delete;

  const Path& directory() const override { return directory_; }
  bool is_intact() const override;
  const DeadJob& predecessor() const override { return predecessor_; }
  void beat(Json status) noexcept override;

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

// As Store::find_claimant.
std::optional<Claimant> find_claimant(const Path& directory);

}  // namespace shardkeep
