// One rank's part in a save, after all ranks have arrived. delivery.h has its last round.
#pragma once

#include <deque>
#include <optional>

#include "ops/job/job.h"
#include "ops/rounds/rounds.h"
#include "ops/save/delivery.h"
#include "ops/save/drain.h"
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
  StateReport summarize(const State& state, EarlyCopy& early) const;
  SaveSetup stage(std::vector<StateReport> reports, const State& state);
  std::vector<DataFile> plan(State& state, const SaveSetup& setup);
  std::vector<DataFile> plan_joint_files(const JointPlan& joint) const;
  void attend();
  void agree_on_plans(const Changes& changes);
  WrittenFiles write();
  State watched_for_edits(const State& state) const;
  void warn_of_edits(const State& watched) const;
  void commit(const Destination& destination);

  Job& job_;
  Rounds& rounds_;
  Path target_ = rounds_.spec().path;
  Delivery delivery_{job_, rounds_};
  std::optional<Drain> drain_;        // for a save through the local tier
  bool lacks_an_optimizer_ = false;   // on rank 0: so it cannot stand for an automatic save
  std::optional<Scratch> own_draft_;  // where the hooks write of a rank that cannot see the draft
  Path draft_;
  bool takes_orders_ = false;  // on rank 0, as is the next
  std::optional<Orders> orders_;
  bool has_joint_files_ = false;
  std::optional<WrittenFiles> bundled_;  // this rank's, if the checkpoint is one file
  std::deque<Object> shares_;
  std::vector<PlannedObject> plan_;  // of `shares_`
  std::uint64_t plan_digest_ = 0;
  std::optional<Writer> writer_;
};

}  // namespace shardkeep
