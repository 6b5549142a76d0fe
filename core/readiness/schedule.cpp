#include "readiness/schedule.h"

#include <fmt/format.h>

#include <utility>

namespace shardkeep {

void Schedule::catch_signals(const Launcher& launcher) {
  catcher_ = std::make_unique<SignalCatcher>(settings_.signals);
  launcher_ = launcher;
}

void Schedule::note_step(std::int64_t step) {
  ++turn_;
  step_seconds_ = 0;
  has_turn_ = true;
  is_step_due_ = settings_.every_steps > 0 && step % settings_.every_steps == 0;
}

std::optional<SaveProposal> Schedule::tick(double elapsed_seconds) {
  if (!catcher_ || is_stopping_) return std::nullopt;
  step_seconds_ += elapsed_seconds;
  // A look at /proc is too slow for each turn, at which no time has passed.
  const bool is_orphaned = elapsed_seconds > 0 && launcher_.has_just_died();
  if (const std::optional<int> signal = catcher_->take(); signal || is_orphaned) {
    if (signal) signal_ = signal;
    if (!agreed_stop_.empty() || std::exchange(has_proposed_stop_, true)) return std::nullopt;
    const std::string stop = signal ? fmt::format("rank {} got {}", rank_, signal_name(*signal))
                                    : fmt::format("the launcher of rank {} has died", rank_);
    return SaveProposal{stop};
  }
  if (rank_ != 0 || settings_.every_minutes == 0 || turn_ == 0 || !agreed_turns_.empty()) {
    return std::nullopt;
  }
  unsaved_seconds_ += elapsed_seconds;
  if (unsaved_seconds_ < 60 * settings_.every_minutes) return std::nullopt;
  unsaved_seconds_ = 0;
  return SaveProposal();
}

std::optional<std::string> Schedule::find_impatience() {
  return rank_ == 0 && turn_ > 0 ? launcher_.warn_once_of(step_seconds_) : std::nullopt;
}

TurnOffer Schedule::make_offer(const TurnPoll& poll) {
  has_offered_ = true;
  return {poll.number, has_turn_ ? turn_ : turn_ + 1};
}

bool Schedule::agree(const AgreedTurn& agreed) {
  const auto& [turn, stop] = agreed;
  has_offered_ = false;
  has_proposed_stop_ = has_proposed_stop_ && stop.empty();
  if (!agreed_stop_.empty()) return false;
  // A rank that is behind may have yet to take the turn of the last agreement.
  agreed_turns_.insert(turn);
  agreed_stop_ = stop;
  return !stop.empty();
}

std::optional<int> Schedule::abandon() {
  has_offered_ = has_proposed_stop_ = false;
  if (is_stopping_) return std::nullopt;
  agreed_turns_.clear();
  agreed_stop_.clear();
  return std::exchange(signal_, std::nullopt);
}

std::optional<Due> Schedule::take_turn() {
  if (!std::exchange(has_turn_, false)) return std::nullopt;
  const bool is_agreed = agreed_turns_.contains(turn_);
  agreed_turns_.erase(agreed_turns_.begin(), agreed_turns_.upper_bound(turn_));
  // Before the first step there is nothing new to save, and what was loaded is the better.
  Due due{.is_kept = turn_ > 0 && (is_agreed || is_step_due_),
          .is_trial = settings_.trial && turn_ == 1};
  if (is_agreed && agreed_turns_.empty()) due.stop = agreed_stop_;
  is_stopping_ = !due.stop.empty();
  return due.is_kept || due.is_trial || is_stopping_ ? std::optional(due) : std::nullopt;
}

std::optional<Due> Schedule::take_turn_at_end() {
  if (!std::exchange(has_turn_, false) || !is_step_due_) return std::nullopt;
  return Due{.is_kept = true};
}

void Schedule::end_stop(bool has_stopped) {
  if (has_stopped && catcher_) catcher_->outlive();
  if (has_stopped) return;
  is_stopping_ = false;
  agreed_stop_.clear();
  signal_.reset();
}

}  // namespace shardkeep
