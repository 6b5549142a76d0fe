#include <algorithm>

#include "keeper/keeper.h"

namespace shardkeep {

void Keeper::take_turn(bool as_of_mark) {
  if (closed_ || !automatic_.is_on()) return;
  std::optional<Due> due;
  {
    const Entered entered(*this);
    due = agent_->take_turn();
  }
  if (!due) return;
  save_unasked({due->is_kept ? Occasion::kDue : Occasion::kTrial, as_of_mark,
                due->is_trial || !due->stop.empty()});
  if (!due->stop.empty()) stop(due->stop);
}

// Rank 0 alone calls, since it may have worked on for an hour after the others' scripts ended.
void Keeper::save_last_if_due() {
  if (closed_ || !automatic_.is_on()) return;
  {
    const Entered entered(*this);
    const bool is_due =
        agent_->change([](Board& board) { return board.schedule.take_last_turn(); });
    if (!is_due || trainer().rank() != 0) return;
    if (!agree(model_when_due_, sample_first_model())) {
      return trainer().log(
          SK_LOG_WARNING,
          fmt::format("step {} was due to be saved, but no step followed and the script has since "
                      "changed the model. Call mark() at the end of the loop body",
                      step()));
    }
  }
  save_unasked({Occasion::kLast, true, false});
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
void Keeper::stop(const std::string& reason) {
  const std::optional<FileSet> latest = job_->latest();
  const Error stopped(SK_ERROR_PREEMPTED, "{}, so the job stops after step {}{}", reason, step(),
                      latest ? ", which is saved as " + latest->directory.string() : "");
  if (trainer().rank() == 0) trainer().log(SK_LOG_WARNING, stopped.what());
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
