// A run's latest checkpoints in a fast folder on each host, on their way to the run's directory.
// A host has the data files that its ranks wrote, and rank 0's also has the manifest.
#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <string>

#include "format/manifest.h"
#include "store/store.h"
#include "tier/spare_files.h"

namespace shardkeep {

// One rank's view. Thread-safe.
class LocalTier {
 public:
  LocalTier(const Path& local_dir, const Path& run, int rank);

  // It has a directory for each copy's id, and in that one with the checkpoint's name.
  const Path& folder() const { return folder_; }
  // Throws if this user cannot make folders in local_dir.
  void check_access() const;
  FileSet place_of(const std::string& name, const std::string& id) const;
  // Makes the folder in which hooks write. It has that name too.
  Path make_draft(const FileSet& copy) const;
  Path draft_of(const FileSet& copy) const;

  // For the data files of a new copy. The first call removes what earlier jobs have left, unless
  // this one has noted it.
  Files& begin(const FileSet& copy);
  bool has_begun() const;
  // On rank 0, once all ranks' files are durable. It takes in what the draft has.
  void commit(const FileSet& copy, Manifest& manifest, bool must_be_drained) const;
  bool must_be_drained(const FileSet& copy) const;

  // The newest copy stays for a restart, and others only until they are released.
  void note_committed(const FileSet& copy);
  void release(const FileSet& copy);
  std::optional<FileSet> newest() const;
  void note_delivered(const FileSet& copy);
  // The newest, unless that has reached the run's directory.
  std::optional<FileSet> undelivered() const;

  // At a job's end, with all delivered: another run's first save may now take the room.
  void retire() const;

  // On rank 0. Whether it is the first that this job saves at or after a multiple of those steps.
  bool is_milestone(std::int64_t step, std::int64_t every_steps);

  // The clock of the last checkpoint that has gone from this host to the run's directory, or 0.
  std::int64_t drained_clock() const;
  void note_drained(std::int64_t clock) const;

 private:
  void remove(const FileSet& copy, std::unique_lock<std::mutex> lock);

  const Path folder_;
  SpareFiles spares_;
  mutable std::mutex mutex_;
  // By id, with whether this job wrote it. Only then is it known that nobody reads it.
  std::map<std::string, bool> committed_;
  std::optional<std::string> last_begun_;
  std::optional<FileSet> newest_;
  bool is_newest_released_ = false;
  std::string delivered_id_;
  std::int64_t last_step_ = 0;
};

}  // namespace shardkeep
