// One rank's part in a load, after all ranks have arrived. Runs on the trainer's thread.
#pragma once

#include <deque>
#include <future>
#include <map>
#include <optional>
#include <string>

#include "ops/job/job.h"
#include "ops/load/choice.h"
#include "ops/load/mirror.h"
#include "ops/rounds/rounds.h"
#include "reading/checkpoint.h"
#include "reading/spool.h"
#include "state/abi_state.h"

namespace shardkeep {

// A checkpoint as a trainer's own code can read it.
struct Found {
  Path original;
  // On a rank that cannot see the original, or if another job may prune that.
  std::unique_ptr<Mirror> mirror;
  // Verified and open, for a load that comes next. Null on a rank that cannot see it.
  std::unique_ptr<Checkpoint> checkpoint;
  bool is_named = false;
  std::string id_read_by_hooks;  // if any have; the load that comes next must be of that one

  const Path& local() const { return mirror ? mirror->path() : original; }
  Path original_of(const Path& path) const { return mirror && path == local() ? original : path; }
};

class Load {
 public:
  struct Result {
    std::optional<std::int64_t> step;           // if the whole job was loaded
    std::map<std::string, std::int64_t> steps;  // of the optimizers that were
    Names untracked;                            // what a load of the whole job had no object for
    std::vector<FileSet> left_over;             // local copies that are yet to be drained
  };

  // No tensor or value of `tracked` is read.
  Load(Job& job, Rounds& rounds, const State& tracked, const sk_receiver& receiver)
      : job_(job), rounds_(rounds), tracked_(tracked), receiver_(receiver) {}

  // Nothing is overwritten until the files are verified and every rank's objects match.
  // Uses up the checkpoint of `found`, if the path is that one's.
  Result run(const std::optional<Path>& path, const std::optional<Names>& only, Found& found);

  // Only chooses and verifies. A mirror gets the files of hooks that match `needed`.
  Found find(const Path& path, const std::string& needed);

  bool has_overwritten() const { return overwritten_; }

 private:
  std::vector<ObjectInfo> choose_objects(const Checkpoint& checkpoint,
                                         const std::optional<Names>& only) const;
  bool take_found(const std::optional<Path>& path, Found& found, bool was_read_by_hooks);
  [[noreturn]] void refuse_files_of_hooks(const Found& found);
  void warn_of_model_beside(const Path& path);
  void note_descent(bool resumes, bool is_named, std::future<std::vector<Listing>> beside);
  bool restore_pretrained(const std::optional<Path>& path, const std::optional<Names>& only);
  bool hold_files(TensorSource& checkpoint, const std::vector<WantedBox>& reads);
  bool needs_spool(const TensorSource& exposed) const;
  bool may_have_live_job(const Path& checkpoint) const;
  std::optional<Spool> make_spool(const TensorSource& checkpoint, std::span<const WantedBox> reads,
                                  const Fetcher::Room& room);
  void restore(TensorSource& checkpoint, const std::vector<ObjectInfo>& objects,
               const Origin& origin);
  std::vector<WantedBox> match(TensorSource& checkpoint, const std::vector<ObjectInfo>& objects,
                               const Origin& origin, std::deque<Object>& destinations);
  void warn_of_other_ranks(const Checkpoint& checkpoint, const std::vector<ObjectInfo>& objects);

  Job& job_;
  Rounds& rounds_;
  const State& tracked_;
  const sk_receiver& receiver_;
  std::optional<Index> own_replica_;  // if each rank gets its own back
  bool overwritten_ = false;
  Choice choice_;  // may serve other ranks until the request is over
};

}  // namespace shardkeep
