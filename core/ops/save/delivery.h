// One rank's part in putting a checkpoint in its store. Whatever fails in its last round, what each
// rank reports is what the store has.
#pragma once

#include <future>
#include <memory>
#include <optional>

#include "ops/job/job.h"
#include "ops/rounds/file_server.h"
#include "ops/rounds/rounds.h"
#include "ops/save/save_rounds.h"

namespace shardkeep {

// Destroying it on rank 0 removes what was not committed.
class Delivery {
 public:
  Delivery(Job& job, Rounds& rounds) : job_(job), rounds_(rounds) {}

  // On rank 0. Later calls give the same transaction.
  Transaction& begin(const Path& target);
  Destination open(const Path& target);
  // Lets ranks that cannot see these write there through this one.
  void serve(std::vector<Path> directories, const Path& readable = {});

  // All ranks. The store's files, or rank 0's for a rank that cannot see the destination.
  // They are named as those of the rank `writer`.
  DataOutput output_to(const Destination& destination, int writer);
  Files& files_of_rank_0();
  // The last round. Returns whether all went well, and otherwise qualifies the request's outcome.
  bool conclude(const WrittenFiles& written, const Destination& destination);

  // Ends its timing, and logs it.
  void report(const std::string& place, std::uint64_t bytes);

  // On rank 0. With an id, it has its place in the job's lineage too.
  Manifest manifest;
  bool is_repeat = false;  // for a caller that came too late for the last save

 private:
  void move_other_branch_away(const Path& target);
  void claim_run_of(const Path& target);
  CommitOutcome decide_outcome(const WrittenFiles& written, const FileSet& staged);
  CommitOutcome learn_outcome(const Error& cause, const FileSet& staged);
  CommitOutcome commit_checkpoint(const std::vector<WrittenFiles>& written);
  void prune_after_commit();
  bool may_lose_synced_files();

  Job& job_;
  Rounds& rounds_;
  Path target_;
  std::unique_ptr<Transaction> transaction_;        // on rank 0
  std::future<std::vector<Listing>> listed_ahead_;  // likewise
  std::unique_ptr<FileServer> server_;              // on rank 0
  std::unique_ptr<Files> remote_;
  bool writes_remotely_ = false;
};

bool can_see(Files& files, const Path& directory);

}  // namespace shardkeep
