// What a keeper knows of its trainer's collectives: from its gate, or else from the trainer's own
// counts.
#pragma once

#include <atomic>
#include <memory>

#include "gate/gate.h"
#include "gate/timeline.h"
#include "trainer/trainer.h"

namespace shardkeep {

// Thread-safe once `set_gate` is past. It may call the trainer, so never with a lock held.
class Collectives {
 public:
  explicit Collectives(const Trainer& trainer);

  void set_gate(std::unique_ptr<Gate> gate) { gate_ = std::move(gate); }
  // Null for a trainer that is not gated.
  Gate* find_gate() const { return gate_.get(); }
  Gate& gate() const;
  Timeline& timeline() { return timeline_; }

  bool are_counted() const { return trainer_.is_gated() || trainer_.counts_collectives(); }
  Counts count() const;
  // Less those that other threads have reached since, which do not show that the trainer has moved.
  Counts count_by_trainer() const;
  // What ranks subtract from their counts after a place that all pass, to compare them. A gate's
  // agree as they are.
  Counts baseline() const { return gate_ ? Counts() : count(); }
  // Whether a peer that is left to run on could block the reading of its own GPU.
  bool are_unheld_on_a_gpu() const;

  // As in shardkeep/gate.h.
  bool reach(Gate::Group& group, const std::string& collective);
  bool wait(Gate::Group& group, double seconds) const;
  Error timeout_error(Gate::Group& group, double seconds) const;

  void leave();

 private:
  const Trainer& trainer_;
  std::unique_ptr<Gate> gate_;
  Timeline timeline_;
  std::atomic<bool> has_left_ = false;
};

}  // namespace shardkeep
