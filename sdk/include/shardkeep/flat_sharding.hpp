// The step hooks that most strategies need: each rank of a group owns a run of every unit. They
// choose when a unit is gathered, reduced and freed. To change how, override the virtual functions.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <utility>
#include <vector>

#include "shardkeep/abi.hpp"
#include "shardkeep/lender.hpp"
#include "shardkeep/plugin.h"

namespace shardkeep {

enum class WeightsStay { kAlways, kUntilBackward, kWhileRunning };

struct FlatPolicy {
  // How many neighbouring ranks share out one copy; it must divide the ranks. 0 means all.
  std::uint32_t group_size = 0;
  WeightsStay weights = WeightsStay::kWhileRunning;
  bool keeps_whole_gradients = false;
  // Each rank's run is a multiple of this many elements.
  std::int64_t block = 1;
  // Sums gradients only within each group. A finish_step of your own brings the groups together.
  bool replicas_differ = false;
};

class FlatSharding {
 public:
  FlatSharding(const sk_model_setup& setup, FlatPolicy policy)
      : lender_(setup.lender),
        size_(policy.group_size == 0 ? setup.ranks : policy.group_size),
        place_(setup.rank % size_),
        replica_(setup.rank / size_),
        replicas_(setup.ranks / size_),
        policy_(policy) {
    // Two groups, since a rank reduces a unit late if it cannot tell that its gradients are in.
    if (size_ > 1) gathering_ = lender_.split(size_);
    if (size_ > 1) reducing_ = lender_.split(size_);
    if (replicas_ > 1) replicating_ = lender_.split(replicas_, size_);
  }
  virtual ~FlatSharding() = default;

  sk_layout lay_out(const sk_unit& given) {
    Unit& unit = units_.emplace_back();
    unit.number = units_.size() - 1;
    unit.trainable = (given.flags & SK_UNIT_TRAINABLE) != 0;
    unit.encloses = (given.flags & SK_UNIT_ENCLOSES) != 0;
    unit.stays = size_ == 1 || policy_.weights == WeightsStay::kAlways;
    // Sharding what stays whole, and has no optimizer state, would only add traffic.
    unit.is_cut = size_ > 1 && (unit.trainable || !unit.stays);

    sk_layout& layout = unit.layout = make_sized<sk_layout>();
    layout.flags = policy_.replicas_differ ? SK_LAYOUT_REPLICAS_DIFFER : 0;
    layout.replica = replica_;
    layout.replicas = replicas_;
    const auto [whole, begin, run] = unit.is_cut ? cut(unit, given) : equal_runs(given, 0, 1);
    layout.begin = begin;
    layout.weights = lender_.allocate(given.compute_dtype, whole);
    const bool shares = unit.stays && std::strcmp(given.master_dtype, given.compute_dtype) == 0;
    layout.masters = shares ? sk_span{layout.weights.buffer, begin, run}
                            : lender_.allocate(given.master_dtype, run);
    release_weights(unit);
    if (!unit.trainable) return layout;
    layout.gradients = lender_.allocate(given.master_dtype, whole);
    layout.master_gradients = keeps_gradients() ? own_part(unit, layout.gradients)
                                                : lender_.allocate(given.master_dtype, run);
    release_gradients(unit);
    return layout;
  }

  void before_forward(const sk_event& event) { gather_and_prefetch(event, Weights::kHeld); }

  void after_forward(const sk_event& event) {
    Unit& unit = units_.at(event.unit);
    if (frees_early() && !unit.encloses) release_weights(unit);
  }

  void before_backward(const sk_event& event) {
    gather_and_prefetch(event, Weights::kEmpty);
    const Unit& unit = units_.at(event.unit);
    if (unit.trainable) lender_.make_resident(unit.layout.gradients);
  }

  void after_backward(const sk_event& event) {
    const bool synchronizes = (event.flags & SK_EVENT_SYNCHRONIZES) != 0;
    Unit& unit = units_.at(event.unit);
    if (synchronizes || frees_early()) release_weights(unit);
    if (!synchronizes || !unit.trainable) return;
    if (unit.is_cut) {
      lender_.make_resident(unit.layout.master_gradients);
      unit.reduction = start_reduction(unit);
    } else if (sums_replicas()) {
      unit.reduction = {lender_.all_reduce(replicating_, unit.layout.gradients)};
    }
    // Waiting here could deadlock with a rank that needs a gather before it can reduce.
    const auto is_done = [&](LentCalls::Work work) { return lender_.is_done(work); };
    for (Unit& earlier : units_) {
      if (std::ranges::all_of(earlier.reduction, is_done)) end_reduction(earlier);
    }
  }

  void after_pass(const sk_event& event) {
    const bool was_backward = (event.flags & SK_EVENT_BACKWARD) != 0;
    if (was_backward && (event.flags & SK_EVENT_SYNCHRONIZES) != 0) return end_reductions();
    for (Unit& unit : units_) {
      end_reduction(unit);
      if (!was_backward && (event.flags & SK_EVENT_RECORDS) == 0) release_weights(unit);
      if (unit.weights == Weights::kEmpty) continue;
      // Between the backwards of one step nothing changes the masters. After a forward anything
      // may.
      unit.weights = was_backward ? Weights::kCurrent : Weights::kHeld;
    }
  }

  void after_step(const sk_event& event) {
    for (Unit& unit : units_) {
      release_weights(unit);
      if (unit.trainable && (event.flags & SK_EVENT_DROPS_GRADIENTS) != 0) {
        lender_.free(unit.layout.master_gradients);
      }
    }
  }

 protected:
  using Works = std::vector<LentCalls::Work>;

  // Held weights are good for the backward of the forward that gathered them.
  enum class Weights { kEmpty, kHeld, kCurrent };

  struct Unit {
    std::size_t number = 0;
    sk_layout layout{};
    bool is_cut = false;
    bool trainable = false;
    bool encloses = false;
    bool stays = false;
    Weights weights = Weights::kEmpty;
    Works gather;
    Works reduction;
  };

  // Of a unit's elements with their padding: how many there are, and which this rank owns.
  struct Cut {
    std::int64_t whole = 0;
    std::int64_t begin = 0;
    std::int64_t count = 0;
  };

  // These five are only for units that are cut. This one may also set the layout's flags, offsets
  // and tolerances.
  virtual Cut cut(Unit& /*unit*/, const sk_unit& given) { return equal_runs(given, place_, size_); }

  // Together they fill the weights, which are resident, from the masters. The second runs once the
  // works have been waited for.
  virtual Works start_gather(const Unit& unit) {
    place_own_weights(unit);
    return {lender_.all_gather(gathering_, unit.layout.weights)};
  }
  virtual void finish_gather(const Unit& /*unit*/) {}

  // Likewise they sum the group's gradients into the master gradients.
  virtual Works start_reduction(const Unit& unit) {
    return {lender_.reduce_scatter(reducing_, unit.layout.master_gradients, unit.layout.gradients)};
  }
  virtual void finish_reduction(const Unit& /*unit*/) {}

  // Of a span that has the whole unit.
  static sk_span own_part(const Unit& unit, const sk_span& whole) {
    return {whole.buffer, whole.offset + unit.layout.begin, unit.layout.masters.count};
  }

  void place_own_weights(const Unit& unit) const {
    const sk_span own = own_part(unit, unit.layout.weights);
    if (own.buffer != unit.layout.masters.buffer) lender_.copy(own, unit.layout.masters);
  }

  const LentCalls lender_;
  // This rank's group, its place in that, and likewise among the groups.
  const std::uint32_t size_;
  const std::uint32_t place_;
  const std::uint32_t replica_;
  const std::uint32_t replicas_;
  // The first two are of this rank's group, and the third has one rank of each. Each is 0 if it
  // would have one rank.
  LentCalls::Group gathering_ = 0;
  LentCalls::Group reducing_ = 0;
  LentCalls::Group replicating_ = 0;

 private:
  bool frees_early() const { return size_ > 1 && policy_.weights == WeightsStay::kWhileRunning; }
  bool keeps_gradients() const { return size_ == 1 || policy_.keeps_whole_gradients; }
  bool sums_replicas() const { return replicas_ > 1 && !policy_.replicas_differ; }

  Cut equal_runs(const sk_unit& given, std::int64_t place, std::int64_t parts) const {
    const std::int64_t stripe = policy_.block * parts;
    const std::int64_t run = (given.elements + stripe - 1) / stripe * policy_.block;
    return {run * parts, run * place, run};
  }

  // Returns whether there were any.
  bool wait(Works& works) const {
    const Works started = std::exchange(works, {});
    for (const LentCalls::Work work : started) lender_.wait(work);
    return !started.empty();
  }

  // Gathers those that are no better than `stale`.
  void gather_and_prefetch(const sk_event& event, Weights stale) {
    for (const std::int64_t index : {event.unit, event.next}) {
      if (index >= 0 && units_.at(index).weights <= stale) begin_gather(units_[index]);
    }
    end_gather(units_[event.unit]);
  }

  void begin_gather(Unit& unit) {
    if (!unit.stays) lender_.make_resident(unit.layout.weights);
    if (unit.is_cut) {
      unit.gather = start_gather(unit);
    } else {
      place_own_weights(unit);
    }
    unit.weights = Weights::kCurrent;
  }

  void end_gather(Unit& unit) {
    if (wait(unit.gather)) finish_gather(unit);
  }

  void release_weights(Unit& unit) {
    end_gather(unit);
    unit.weights = Weights::kEmpty;
    if (!unit.stays) lender_.free(unit.layout.weights);
  }

  void release_gradients(const Unit& unit) const {
    if (!keeps_gradients()) lender_.free(unit.layout.gradients);
  }

  void end_reduction(Unit& unit) {
    if (!wait(unit.reduction)) return;
    if (unit.is_cut) finish_reduction(unit);
    release_gradients(unit);
  }

  void end_reductions() {
    Works across;
    for (auto unit = units_.rbegin(); unit != units_.rend(); ++unit) {
      end_reduction(*unit);
      if (!unit->trainable || !unit->is_cut || !sums_replicas()) continue;
      across.push_back(lender_.all_reduce(replicating_, unit->layout.master_gradients));
    }
    wait(across);
  }

  const FlatPolicy policy_;
  std::vector<Unit> units_;
};

}  // namespace shardkeep
