// The checkpoints in a run's directory.
#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "base/error.h"
#include "base/text.h"
#include "store/file_system.h"
#include "store/manifest.h"

namespace shardkeep {

// Known from the manifest alone; the data files are not looked at.
struct Listing {
  Path path;
  std::optional<Error> problem;  // if set, the rest is unknown
  std::string id;
  std::int64_t sequence = 0;
  std::int64_t step = 0;
  int ranks = 0;
  std::uint64_t bytes = 0;
  std::string created;
  Names strategies;  // of its models
  Metrics metrics;
};

// "checkpoint-400" or "checkpoint_400".
bool is_numbered_name(std::string_view name);

// One more than the highest N of any checkpoint_N in the directory, whoever wrote it.
std::int64_t next_checkpoint_number(FileSystem& files, const Path& directory);

// Remembers the manifests that it has read, so a long run does not read them all at every save.
// Thread-safe.
class Catalog {
 public:
  explicit Catalog(FileSystem& files) : files_(files) {}

  // Nothing if no checkpoint was ever committed there.
  std::optional<Listing> look_at(const Path& checkpoint);

  // Those with a problem, then the others, newest first.
  std::vector<Listing> list(const Path& directory);

  // The checkpoint at a path that a user gave, or those of the run there. Throws if there is none.
  std::vector<Listing> resolve(const Path& path);

  // What a load found by reading the data files.
  void note_damaged(const std::string& id);
  bool is_known_damaged(const std::string& id);

 private:
  FileSystem& files_;
  std::mutex mutex_;
  std::map<Path, std::pair<FileStatus, Listing>> known_;
  std::set<std::string> damaged_;
};

}  // namespace shardkeep
