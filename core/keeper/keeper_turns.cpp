#include <algorithm>
#include <cmath>

#include "keeper/keeper.h"
#include "preemption/supervision.h"

namespace shardkeep {

bool Keeper::is_due() const {
  return agent_->inspect([](const Board& board) { return board.schedule.is_step_due(); });
}

void Keeper::catch_signals() {
  const std::vector<int>& signals = config_.automatic.signals;
  if (std::exchange(catches_signals_, true)) return;
  const bool hears_of_ends = std::ranges::count(signals, SIGTERM) > 0;
  const Launcher launcher = signals.empty() || is_supervised() ? Launcher() : Launcher::find();
  agent_->change(
      [&](Board& board) { board.schedule.catch_signals(hears_of_ends ? launcher : Launcher()); });
  if (!signals.empty()) tell_supervisor({.signals = signals});
  if (const std::optional<std::string> warning = launcher.warning();
      warning && trainer().rank() == 0) {
    trainer().log(SK_LOG_WARNING, *warning);
  }
}

void Keeper::save_if_due(std::uint32_t place, bool at_fence) {
  if (closed_ || !config_.automatic.is_on()) return;
  const bool at_end = place == SK_PLACE_AT_END;
  std::optional<Due> due;
  // Without a save that they did not ask for, ranks would wait in a collective or in closing.
  Unasked how{.as_of_mark = at_fence || at_end,
              .least_timeout_seconds = at_end ? HUGE_VAL : trainer().collective_timeout_seconds()};
  {
    const Entered entered(*this);
    due = at_end ? agent_->change([](Board& board) { return board.schedule.take_turn_at_end(); })
                 : agent_->take_turn();
    if (!due) return;
    how.has_other_model = at_end && !agree(model_when_due_, sample_first_model());
  }
  how.occasion = due->is_kept ? Occasion::kDue : Occasion::kTrial;
  how.ends_job = !due->stop.empty();
  how.is_awaited = due->is_trial || how.ends_job;
  const auto end_stop = [&](bool has_stopped) {
    if (due->stop.empty()) return;
    agent_->change([&](Board& board) { board.schedule.end_stop(has_stopped); });
  };
  try {
    if (due->is_kept || due->is_trial) save_unasked(how);
  } catch (...) {
    end_stop(false);
    throw;
  }
  end_stop(true);
  if (!due->stop.empty() && place == SK_PLACE_BETWEEN_STEPS) stop(due->stop, due->is_kept);
}

void Keeper::save_unasked(const Unasked& how) {
  unasked_ = how;
  try {
    if (!trainer().save(how.occasion == Occasion::kTrial)) save({});
  } catch (...) {
    unasked_ = {};
    throw;
  }
  unasked_ = {};
}

// No rank leaves before all have heard of the commit: a launcher ends the rest when the first
// exits.
void Keeper::stop(const std::string& reason, bool has_saved) {
  const std::optional<FileSet> latest = job_->latest();
  const Error stopped(SK_ERROR_PREEMPTED, "{}, so the job stops {}", reason,
                      has_saved && latest ? fmt::format("after step {}, which is saved as {}",
                                                        step(), latest->directory.string())
                                          : "before it has made a step");
  if (trainer().rank() == 0) trainer().log(SK_LOG_WARNING, stopped.what());
  tell_supervisor({.has_stopped = true});
  own_saves_.clear();
  close(std::nullopt);
  throw Error(stopped);
}

Samples Keeper::sample_first_model() {
  const auto model = std::find_if(tracked_.begin(), tracked_.end(),
                                  [](const Object& one) { return one.kind == SK_KIND_MODEL; });
  if (model == tracked_.end()) return {};
  const MarkPointer mark =
      agent_->inspect([](const Board& board) { return board.progress.latest_mark(); });
  const Description state = trainer().describe(kEveryPart, mark->kept, {model->name});
  agent_->wait_for_devices();
  Samples samples = sample_replicated(state.objects);
  for (const auto& [name, sample] : take_samples(state.objects)) samples[name] ^= sample;
  return samples;
}

}  // namespace shardkeep
