// One rank's part in a save, after all ranks have arrived. save_commit.cpp has its last round.
#pragma once

#include <deque>
#include <optional>

#include "ops/job/job.h"
#include "ops/rounds/rounds.h"
#include "ops/save/save_rounds.h"
#include "staging/scratch.h"

namespace shardkeep {

// Destroying it stops the writing and, on rank 0, removes what was not committed.
class Save {
 public:
  Save(Job& job, Rounds& rounds) : job_(job), rounds_(rounds) {}

  void run();

 private:
  bool is_passed_over();
  bool is_made_already() const;
  void draft();
  Path choose_target();
  Transaction& begin(const Path& target);
  void move_other_branch_away(const Path& target);
  void claim_run_of(const Path& target);
  StateReport summarize(const State& state) const;
  SaveSetup stage(std::vector<StateReport> reports);
  std::vector<DataFile> plan(const State& state, const SaveSetup& setup);
  void attend();
  void agree_on_plans(const Changes& changes);
  WrittenFiles write();
  // These are in save_commit.cpp.
  CommitOutcome conclude(const WrittenFiles& written, const FileSet& staged);
  CommitOutcome learn_outcome(const Error& cause, const FileSet& staged);
  CommitOutcome commit_checkpoint(const std::vector<WrittenFiles>& written);
  void prune_after_commit();
  bool may_lose_synced_files();

  Job& job_;
  Rounds& rounds_;
  Path target_ = rounds_.spec().path;
  std::unique_ptr<Transaction> transaction_;  // on rank 0
  Manifest manifest_;                         // on rank 0
  bool is_repeat_ = false;           // on rank 0: for a caller that came too late for the last save
  bool lacks_an_optimizer_ = false;  // on rank 0: so it cannot stand for an automatic save
  std::unique_ptr<FileServer> server_;  // on rank 0
  // On a rank that cannot see the staging directory: rank 0's files, and where its own hooks write.
  std::unique_ptr<Files> remote_;
  std::optional<Scratch> own_draft_;
  Path draft_;
  std::deque<Object> shares_;
  std::vector<PlannedObject> plan_;  // of `shares_`
  std::uint64_t plan_digest_ = 0;
  std::optional<Writer> writer_;
};

}  // namespace shardkeep
