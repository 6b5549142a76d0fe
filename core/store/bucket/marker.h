// What a save or a removal in a bucket leaves in the run's directory while it is under way, so that
// a later job can finish it or undo it. docs/internals/buckets.md has the steps.
#pragma once

#include <map>
#include <mutex>
#include <string>

#include "bucket/bucket.h"
#include "store/store.h"

namespace shardkeep {

struct Marker {
  enum class State { kWriting, kCommitting, kRevoked, kRemoving };

  // Of this process, now.
  static Marker begin(const FileSet& files, State state);
  static std::optional<Marker> decode(const std::string& text);
  std::string encode() const;

  State state = State::kWriting;
  std::string name;  // of the checkpoint's directory
  std::string id;
  std::string identity;
  double time = 0;
  Names replaced;  // the ids whose files go once it has committed
  Names attached;  // what a removal takes beside the files with its id
};

inline constexpr std::uint64_t kMaxMarkerBytes = kMaxManifestBytes;

Path marker_path(const FileSet& files);

// Several at once.
void remove_files(Bucket& bucket, const Path& directory, const Names& paths);

// For a checkpoint that is committed, of which `tree` is a listing. It can be run again.
void place_attachments(Bucket& bucket, const Path& checkpoint, const Manifest& manifest,
                       const Bucket::Tree& tree);

// Never fails: a job may save without the permission for this.
void abort_uploads_of(Bucket& bucket, const FileSet& files);

// Removes the files with these ids.
void remove_ids(Bucket& bucket, const Path& checkpoint, const Names& ids, const Bucket::Tree& tree);

// For a marker whose work can no longer commit, or has: brings the directory in line with its
// manifest, and removes the marker.
void settle(Bucket& bucket, const Path& run, const Marker& marker);

// The markers that this process could not settle, as in an outage. Thread-safe.
class Unsettled {
 public:
  void add(const Path& run, const Marker& marker, bool may_yet_commit);
  bool has(const std::string& id);
  // Those beside a checkpoint that has just been committed. One that may yet commit waits for a
  // commit under its own name, after which its condition fails. Stops at the first that fails
  // again.
  void settle_beside(Bucket& bucket, const Path& checkpoint);

 private:
  struct Entry {
    Path run;
    Marker marker;
    bool may_yet_commit;
  };

  std::mutex mutex_;
  std::map<std::string, Entry> by_id_;
};

// Settles the markers of jobs that are dead.
void clear_markers(Bucket& bucket, const Path& run, const DeadJob& dead);

// As Store::revoke.
bool revoke_marker(Bucket& bucket, const FileSet& files);

}  // namespace shardkeep
