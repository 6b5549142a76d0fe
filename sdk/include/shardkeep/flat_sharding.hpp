// The step hooks that most strategies need: each rank of a group owns an equal run of every unit.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>
#include <vector>

#include "shardkeep/abi.hpp"
#include "shardkeep/plugin.h"

namespace shardkeep {

// A lender's error on its way up through a hook.
struct LenderFailure {
  sk_error* error;
};

enum class WeightsStay { kAlways, kUntilBackward, kWhileRunning };

struct FlatPolicy {
  // How many neighbouring ranks share out one copy; it must divide the ranks. 0 means all.
  std::uint32_t group_size = 0;
  WeightsStay weights = WeightsStay::kWhileRunning;
  bool keeps_whole_gradients = false;
};

class FlatSharding {
 public:
  FlatSharding(const sk_model_setup& setup, FlatPolicy policy)
      : lender_(read_sized(setup.lender)), policy_(policy) {
    size_ = policy.group_size == 0 ? setup.ranks : policy.group_size;
    place_ = setup.rank % size_;
    replica_ = setup.rank / size_;
    replicas_ = setup.ranks / size_;
    // Two groups, since a rank reduces a unit late if it cannot tell that its gradients are in.
    if (size_ > 1) call(lender_.split, size_, 1U, &gathering_);
    if (size_ > 1) call(lender_.split, size_, 1U, &reducing_);
    if (replicas_ > 1) call(lender_.split, replicas_, size_, &replicating_);
  }

  sk_layout lay_out(const sk_unit& given) {
    Unit& unit = units_.emplace_back();
    unit.trainable = (given.flags & SK_UNIT_TRAINABLE) != 0;
    unit.encloses = (given.flags & SK_UNIT_ENCLOSES) != 0;
    unit.stays = size_ == 1 || policy_.weights == WeightsStay::kAlways;
    // Sharding what stays whole, and has no optimizer state, would only add traffic.
    unit.parts = unit.stays && !unit.trainable ? 1 : size_;
    const std::int64_t run = (given.elements + unit.parts - 1) / unit.parts;

    sk_layout& layout = unit.layout = make_sized<sk_layout>();
    layout.begin = unit.parts > 1 ? run * place_ : 0;
    layout.replica = replica_;
    layout.replicas = replicas_;
    layout.weights = allocate(given.compute_dtype, run * unit.parts);
    const bool shares = unit.stays && std::strcmp(given.master_dtype, given.compute_dtype) == 0;
    layout.masters = shares ? own_part(unit, layout.weights) : allocate(given.master_dtype, run);
    release_weights(unit);
    if (!unit.trainable) return layout;
    layout.gradients = allocate(given.master_dtype, run * unit.parts);
    layout.master_gradients =
        keeps_gradients() ? own_part(unit, layout.gradients) : allocate(given.master_dtype, run);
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
    if (unit.trainable) call(lender_.set_resident, unit.layout.gradients.buffer, 1U);
  }

  void after_backward(const sk_event& event) {
    const bool synchronizes = (event.flags & SK_EVENT_SYNCHRONIZES) != 0;
    Unit& unit = units_.at(event.unit);
    if (synchronizes || frees_early()) release_weights(unit);
    if (!synchronizes || !unit.trainable) return;
    const sk_layout& layout = unit.layout;
    if (size_ > 1) {
      call(lender_.reduce_scatter, reducing_, &layout.master_gradients, &layout.gradients,
           &unit.reduction);
    } else if (replicas_ > 1) {
      call(lender_.all_reduce, replicating_, &layout.gradients, &unit.reduction);
    }
    // Waiting here could deadlock with a rank that needs a gather before it can reduce.
    for (Unit& earlier : units_) {
      std::uint32_t done = 0;
      if (earlier.reduction != 0) call(lender_.is_done, earlier.reduction, &done);
      if (done != 0) finish_reduction(earlier);
    }
  }

  void after_pass(const sk_event& event) {
    const bool was_backward = (event.flags & SK_EVENT_BACKWARD) != 0;
    if (was_backward && (event.flags & SK_EVENT_SYNCHRONIZES) != 0) return finish_reductions();
    for (Unit& unit : units_) {
      finish_reduction(unit);
      if (!was_backward && (event.flags & SK_EVENT_RECORDS) == 0) release_weights(unit);
      if (unit.weights == Weights::kEmpty) continue;
      // Between the backwards of one step nothing changes the masters. After a forward anything
      // may.
      unit.weights = was_backward ? Weights::kCurrent : Weights::kHeld;
    }
  }

  void after_step(const sk_event& /*event*/) {
    for (Unit& unit : units_) release_weights(unit);
  }

 private:
  // Held weights are good for the backward of the forward that gathered them.
  enum class Weights { kEmpty, kHeld, kCurrent };

  struct Unit {
    sk_layout layout{};
    std::uint32_t parts = 1;
    bool trainable = false;
    bool encloses = false;
    bool stays = false;
    Weights weights = Weights::kEmpty;
    std::uint64_t gather = 0;
    std::uint64_t reduction = 0;
  };

  template <typename Function, typename... Arguments>
  void call(Function function, Arguments... arguments) const {
    if (sk_error* error = function(lender_.context, arguments...)) throw LenderFailure{error};
  }

  bool frees_early() const { return size_ > 1 && policy_.weights == WeightsStay::kWhileRunning; }
  bool keeps_gradients() const { return size_ == 1 || policy_.keeps_whole_gradients; }

  sk_span allocate(const char* dtype, std::int64_t count) const {
    sk_span span{0, 0, count};
    call(lender_.allocate, dtype, count, &span.buffer);
    return span;
  }

  static sk_span own_part(const Unit& unit, const sk_span& whole) {
    return {whole.buffer, unit.layout.begin, whole.count / unit.parts};
  }

  void wait(std::uint64_t& work) const {
    if (work != 0) call(lender_.wait, std::exchange(work, 0));
  }

  // Gathers those that are no better than `stale`.
  void gather_and_prefetch(const sk_event& event, Weights stale) {
    for (const std::int64_t index : {event.unit, event.next}) {
      if (index >= 0 && units_.at(index).weights <= stale) start_gather(units_[index]);
    }
    wait(units_[event.unit].gather);
  }

  void start_gather(Unit& unit) {
    const sk_layout& layout = unit.layout;
    const sk_span own = own_part(unit, layout.weights);
    if (!unit.stays) call(lender_.set_resident, own.buffer, 1U);
    if (own.buffer != layout.masters.buffer) call(lender_.copy, &own, &layout.masters);
    if (unit.parts > 1) call(lender_.all_gather, gathering_, &layout.weights, &unit.gather);
    unit.weights = Weights::kCurrent;
  }

  void release_weights(Unit& unit) {
    wait(unit.gather);
    unit.weights = Weights::kEmpty;
    if (!unit.stays) call(lender_.set_resident, unit.layout.weights.buffer, 0U);
  }

  void release_gradients(const Unit& unit) const {
    if (!keeps_gradients()) call(lender_.set_resident, unit.layout.gradients.buffer, 0U);
  }

  void finish_reduction(Unit& unit) {
    if (unit.reduction == 0) return;
    wait(unit.reduction);
    release_gradients(unit);
  }

  void finish_reductions() {
    for (auto unit = units_.rbegin(); unit != units_.rend(); ++unit) {
      finish_reduction(*unit);
      if (!unit->trainable || size_ == 1 || replicas_ == 1) continue;
      call(lender_.all_reduce, replicating_, &unit->layout.master_gradients, &unit->reduction);
    }
    for (Unit& unit : units_) wait(unit.reduction);
  }

  const sk_lender lender_;
  const FlatPolicy policy_;
  std::uint32_t size_ = 1;
  std::uint32_t place_ = 0;
  std::uint32_t replica_ = 0;
  std::uint32_t replicas_ = 1;
  std::uint64_t gathering_ = 0;
  std::uint64_t reducing_ = 0;
  std::uint64_t replicating_ = 0;
  std::vector<Unit> units_;
};

}  // namespace shardkeep
