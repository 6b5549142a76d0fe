// When a rank saves without being asked to. Between two steps of the job it has one turn to do so,
// and all ranks count their turns alike.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <string>

#include "config/config.h"
#include "preemption/launcher.h"
#include "protocol/job_messages.h"
#include "system/signals.h"

namespace shardkeep {

struct Due {
  bool is_kept = false;
  bool is_trial = false;
  std::string stop;  // why the job then ends, if it does
};

// Plain state, guarded by the agent's mutex.
class Schedule {
 public:
  Schedule() = default;
  Schedule(Automatic settings, int rank) : settings_(std::move(settings)), rank_(rank) {}

  // Until there is an optimizer, no turn would come.
  void catch_signals(const Launcher& launcher);

  void note_step(std::int64_t step);
  void note_load() { is_step_due_ = false; }
  void note_save() { unsaved_seconds_ = 0; }

  // What this rank has to propose, on a signal or because time has passed.
  std::optional<SaveProposal> tick(double elapsed_seconds);
  // Once, if a step has taken longer than the launcher was told to wait.
  std::optional<std::string> find_impatience();
  TurnOffer make_offer(const TurnPoll& poll);
  // Returns whether that is the first news of a stop.
  bool agree(const AgreedTurn& agreed);
  // The ranks cannot agree. Returns the signal that this one has held back for that.
  std::optional<int> abandon();

  // Whether every_steps asks for the turn that this rank has.
  bool is_step_due() const { return has_turn_ && is_step_due_; }
  bool must_wait_for_turn() const { return has_turn_ && (has_offered_ || has_proposed_stop_); }
  std::optional<Due> take_turn();
  // Heeds every_steps alone.
  std::optional<Due> take_turn_at_end();
  // After a turn that was to stop the job.
  void end_stop(bool has_stopped);

 private:
  Automatic settings_;
  int rank_ = 0;
  std::unique_ptr<SignalCatcher> catcher_;
  Launcher launcher_;
  double unsaved_seconds_ = 0;
  double step_seconds_ = 0;

  std::int64_t turn_ = 0;
  bool has_turn_ = true;
  bool is_step_due_ = false;

  bool has_offered_ = false;
  bool has_proposed_stop_ = false;
  std::optional<int> signal_;
  std::set<std::int64_t> agreed_turns_;
  std::string agreed_stop_;  // after the last of those
  bool is_stopping_ = false;
};

}  // namespace shardkeep
