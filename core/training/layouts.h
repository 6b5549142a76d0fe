// What a strategy is told of the units, and what its layouts mean for each parameter.
#pragma once

#include <utility>
#include <vector>

#include "shardkeep/plugin.h"
#include "shardkeep/sharding.h"
#include "training/units.h"

namespace shardkeep {

// In the ABI's structs, which borrow from `units`.
class UnitDescriptions {
 public:
  explicit UnitDescriptions(const Units& units);
  UnitDescriptions(const UnitDescriptions&) = delete;
  UnitDescriptions& operator=(const UnitDescriptions&) = delete;

  const std::vector<sk_unit>& all() const { return units_; }

 private:
  std::vector<std::vector<sk_unit_parameter>> parameters_;
  std::vector<sk_unit> units_;
};

// Gives that flat's parameters the layout's offsets. Throws if the layout breaks a rule.
void adopt_layout(const sk_layout& layout, std::size_t flat, Units& units);

// Of a run of a unit's elements, the part that a parameter has: where it begins in the run, and how
// long it is.
std::pair<std::int64_t, std::int64_t> part_in_run(const PackedParameter& parameter,
                                                  std::int64_t begin, std::int64_t count);

// The runs of a unit's gradients that are no parameter's.
std::vector<sk_span> find_padding(const Units& units, std::size_t flat, const sk_span& gradients);

// `are_cut` says of each flat whether any rank lacks some of its masters.
std::vector<sk_placement> place_parameters(const Units& units, std::vector<sk_layout> layouts,
                                           const std::vector<std::uint8_t>& are_cut, int rank,
                                           int ranks);

}  // namespace shardkeep
