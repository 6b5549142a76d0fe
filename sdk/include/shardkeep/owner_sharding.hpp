// Step hooks that give each parameter, whole and in its shape, to one rank of a group. So an
// optimizer such as Muon, which works on whole matrices, needs no change.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <numeric>
#include <utility>
#include <vector>

#include "shardkeep/flat_sharding.hpp"

namespace shardkeep {

class OwnerSharding : public FlatSharding {
 public:
  OwnerSharding(const sk_model_setup& setup, FlatPolicy policy) : FlatSharding(setup, policy) {
    const std::vector<sk_unit> units = read_sized_array(setup.units, setup.unit_count);
    plans_.resize(units.size());
    // Apart, since only the trained ones bring optimizer state and work.
    std::vector<Dealt> trained;
    std::vector<Dealt> frozen;
    for (std::size_t u = 0; u < units.size(); ++u) {
      const auto parameters = read_sized_array(units[u].parameters, units[u].parameter_count);
      plans_[u] = {LentCalls::Counts(size_), LentCalls::Counts(parameters.size())};
      for (std::size_t i = 0; i < parameters.size(); ++i) {
        ((units[u].flags & SK_UNIT_TRAINABLE) != 0 ? trained : frozen)
            .push_back({u, i, parameters[i].elements});
      }
    }
    const std::int64_t block = std::lcm(kAlignment, policy.block);
    deal(std::move(trained), block);
    deal(std::move(frozen), block);
  }

 protected:
  Cut cut(Unit& unit, const sk_unit& /*given*/) override {
    const Plan& plan = plans_[unit.number];
    unit.layout.flags |= SK_LAYOUT_WHOLE_PARAMETERS;
    unit.layout.offsets = plan.offsets.data();
    return {plan.begin_of(size_), plan.begin_of(place_), plan.counts[place_]};
  }

  Works start_gather(const Unit& unit) override {
    place_own_weights(unit);
    return {lender_.all_gather(gathering_, unit.layout.weights, plans_[unit.number].counts)};
  }

  Works start_reduction(const Unit& unit) override {
    Works works;
    sk_span run{unit.layout.gradients.buffer, 0, 0};
    for (std::uint32_t owner = 0; owner < size_; ++owner) {
      run.offset += std::exchange(run.count, plans_[unit.number].counts[owner]);
      if (run.count > 0) works.push_back(lender_.reduce(reducing_, run, owner));
    }
    return works;
  }

  void finish_reduction(const Unit& unit) override {
    const sk_layout& layout = unit.layout;
    if (layout.master_gradients.buffer == layout.gradients.buffer) return;
    lender_.copy(layout.master_gradients, own_part(unit, layout.gradients));
  }

 private:
  // So that each parameter starts where vector instructions and GEMM kernels want it.
  static constexpr std::int64_t kAlignment = 16;

  // A unit has each owner's parameters together, as one run.
  struct Plan {
    LentCalls::Counts counts;   // by owner
    LentCalls::Counts offsets;  // by parameter

    std::int64_t begin_of(std::uint32_t owner) const {
      std::int64_t begin = 0;
      for (std::uint32_t earlier = 0; earlier < owner; ++earlier) begin += counts[earlier];
      return begin;
    }
  };

  struct Dealt {
    std::size_t unit = 0;
    std::size_t index = 0;
    std::int64_t elements = 0;
    std::uint32_t owner = 0;
  };

  // The largest first, each to the rank that has the least so far. Each starts a block.
  void deal(std::vector<Dealt> parameters, std::int64_t block) {
    std::ranges::stable_sort(parameters, std::greater(), &Dealt::elements);
    LentCalls::Counts loads(size_);
    for (Dealt& one : parameters) {
      one.owner = std::ranges::min_element(loads) - loads.begin();
      loads[one.owner] += one.elements;
      Plan& plan = plans_[one.unit];
      plan.offsets[one.index] = plan.counts[one.owner];
      plan.counts[one.owner] += (one.elements + block - 1) / block * block;
    }
    for (const Dealt& one : parameters) {
      plans_[one.unit].offsets[one.index] += plans_[one.unit].begin_of(one.owner);
    }
  }

  std::vector<Plan> plans_;  // by unit
};

}  // namespace shardkeep
