#include "trainer/collectives.h"

namespace shardkeep {

Collectives::Collectives(const Trainer& trainer)
    : trainer_(trainer),
      timeline_({[this](const Device& device) { return trainer_.current_stream(device); },
                 are_counted() ? std::function([this] { return count_by_trainer(); }) : nullptr,
                 trainer.is_gated()}) {}

Gate& Collectives::gate() const {
  if (!gate_) throw Error(SK_ERROR_CALL, "only a trainer with SK_TRAINER_GATED has gates");
  return *gate_;
}

Counts Collectives::count() const {
  return gate_ ? gate_->counts(false) : trainer_.count_collectives();
}

Counts Collectives::count_by_trainer() const { return gate_ ? gate_->counts(true) : count(); }

bool Collectives::are_unheld_on_a_gpu() const {
  return gate_ && !gate_->holds() && trainer_.ranks() > 1 && timeline_.has_devices();
}

bool Collectives::reach(Gate::Group& group, const std::string& collective) {
  if (has_left_) return true;
  // First, since the count tells the agent that it may read this rank.
  timeline_.record();
  return gate_->reach(group, collective);
}

bool Collectives::wait(Gate::Group& group, double seconds) const {
  return gate_->wait(group, seconds, [this] { trainer_.check_interrupt(); });
}

Error Collectives::timeout_error(Gate::Group& group, double seconds) const {
  return {SK_ERROR_RANKS,
          "rank {} has waited {:g} s, the timeout of its process group, to begin {}. If that is "
          "only slow, raise the group's timeout. If this job only hangs with Shardkeep, set "
          "control.gate = false",
          trainer_.rank(), seconds, gate_->explain_wait(group)};
}

void Collectives::leave() {
  has_left_ = true;
  if (gate_) gate_->leave();
}

}  // namespace shardkeep
