// The ways in which an object may lie on the ranks. Core does not know which of them a distributed
// type stands for, so a plugin is shown all, and may refuse any.
#pragma once

#include <string>
#include <vector>

#include "cli/conformance/holding.h"

namespace shardkeep::conformance {

enum class Cut { kReplicated, kRows, kColumns, kFlat, kRowsTwice, kOwners, kByThePlugin };

struct Arrangement {
  std::string distributed_type;
  std::uint32_t kind = SK_KIND_MODEL;
  Cut cut = Cut::kReplicated;

  std::string describe() const;
};

// Those of the types that the plugin declares, and those that its own step hooks make.
std::vector<Arrangement> arrangements_for(const Candidate& candidate);

// An object on all ranks, with an instance of the plugin for each.
struct ArrangedObject {
  Strategies strategies;
  std::vector<Holding> holdings;
};

// Has a tensor for each shape, and one small one that is always replicated.
Refusal arrange(const Candidate& candidate, const Arrangement& arrangement,
                const std::vector<Shape>& shapes, int ranks, ArrangedObject& arranged);

}  // namespace shardkeep::conformance
