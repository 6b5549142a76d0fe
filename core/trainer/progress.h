// Where one rank is in its training loop: its fences and marks.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "protocol/position.h"
#include "state/digest.h"
#include "trainer/trainer.h"

namespace shardkeep {

enum class Standing { kBehind, kLevel, kAhead };

// What a rank keeps at a mark.
struct Mark {
  Names objects;  // that were tracked
  Token kept;
  Sampling samples;
  std::vector<Sampling> equal_masters;  // which a save compares between the ranks
  Events reached;                       // by the devices
  Writes writes;
  std::shared_ptr<const Samples> trainable_shapes;  // if they are compared
  // The counts at the last step or load. Every rank passes those at the same place, which is not
  // so for `track` and explicit marks.
  Counts baseline;
  std::int64_t index = 0;  // explicit marks since then
  bool is_explicit = false;
  Counts counts;  // of an explicit mark, since the baseline
};

using MarkPointer = std::shared_ptr<const Mark>;

// For one thread at a time. Functions that drop marks return them, since destroying one calls the
// trainer back and must wait until no lock is held.
class Progress {
 public:
  using Dropped = std::vector<MarkPointer>;

  Progress() : marks_{std::make_shared<Mark>()} {}

  const Position& position() const { return position_; }
  // The first optimizer's count.
  std::int64_t step() const;
  bool is_stepping() const { return !stepping_.empty(); }
  // Whether this optimizer's fence may be the first of a loop body.
  bool begins_loop(const std::string& optimizer) const {
    return !is_stepping() && (optimizer == first_optimizer_ || optimizer == first_to_step_);
  }

  // Throws unless it is an optimizer that is tracked.
  void check_tracked(const std::string& optimizer) const;

  // Of this rank against a save point. A step that has begun counts as made.
  Standing standing(const Position& point) const;

  const MarkPointer& latest_mark() const { return marks_.back(); }
  // The last mark that is not past the caller's. Null if it is no longer kept.
  MarkPointer mark_for(std::int64_t index) const;

  Dropped track(const Names& optimizers, Mark&& mark);
  void begin_step(const std::string& optimizer);
  // Counts only a step that has begun, so that nested hooks count one.
  Dropped end_step(const std::string& optimizer, Mark&& mark);
  // Takes the mark's counts as the trainer gave them.
  Dropped add_explicit_mark(Mark&& mark);
  // `step` is the job's, for as long as no optimizer is tracked.
  Dropped loaded(const std::map<std::string, std::int64_t>& steps, std::int64_t step, Mark&& mark);
  Dropped restart_marks(Mark&& mark);

 private:
  Position position_;
  std::string first_optimizer_;
  std::string first_to_step_;
  std::int64_t step_without_optimizer_ = 0;
  std::set<std::string> stepping_;
  // Since the last step: a rank can pass several explicit marks before a request reaches it.
  std::vector<MarkPointer> marks_;
};

}  // namespace shardkeep
