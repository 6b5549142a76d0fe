// Which checkpoints a job's saves come after: those that it descends from, and those that its user
// has set aside by starting afresh or by rolling back. Of any other the order is in doubt.
#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <vector>

#include "format/manifest.h"
#include "store/store.h"

namespace shardkeep {

// Thread-safe.
class Lineage {
 public:
  explicit Lineage(Files& files) : files_(files) {}

  // The job has begun to use a directory, so it sets nothing aside that comes there later.
  void note_start(const Path& directory);
  // For one that the job has taken any state from.
  void add(const Manifest& manifest);
  // The job has asked for the newest, and so sets none aside, though there was none.
  void note_resume();
  // The job has asked for this one by name, and so sets aside what came after it, in each
  // directory that it saves in: what is `beside` it now, and in any other what is there by then.
  void note_rollback(const Manifest& manifest, const Path& directory,
                     const std::vector<Listing>& beside);

  // Whether a save over this checkpoint would replace one whose order is in doubt.
  bool is_in_doubt(const Listing& checkpoint, Catalog& catalog);

  // Gives the manifest its time, and its place after the checkpoints `beside` it in the directory.
  void place(Manifest& manifest, const Path& directory, const std::vector<Listing>& beside);
  // Gives it those and its id, and commits.
  void commit(Transaction& transaction, Catalog& catalog, Manifest& manifest, bool adds = false);

 private:
  void meet(const Path& directory, const std::vector<Listing>& listings);

  Files& files_;
  const std::string job_ = random_token(kIdDigits);
  std::mutex mutex_;
  Ancestry ancestry_;
  std::int64_t sequence_ = 0;
  bool starts_afresh_ = true;
  std::optional<Moment> rolled_back_to_;
  std::pair<Path, std::vector<Listing>> at_rollback_;
  std::map<Path, Names> names_at_start_;
  std::set<Path> met_;  // what comes there later, nobody has chosen to set aside
};

// For a load that has taken the newest: a warning of the `listings` that it does not come after.
std::optional<std::string> explain_doubt(const Path& taken, const Manifest& manifest,
                                         const std::vector<Listing>& listings);

}  // namespace shardkeep
