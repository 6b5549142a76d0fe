// The groups of an optimizer of which each rank may step other weights.
//
// Each rank stores its settings as a part. A load finds a group's options by the weights in it.
#pragma once

#include <set>
#include <string>

#include "state/description.h"

namespace shardkeep::detail {

// The same on the ranks that step the same weights, and as in Python.
std::string name_of_part(const std::string& optimizer, const Json& settings);

// The stored settings, as if the optimizer with the `live` ones had saved them. If that one is
// split, `held` has the keys of this rank's weights, and the other keys are left to other ranks.
Json fitted_settings(const Offer& offer, const Json& live, const std::set<std::string>* held);

}  // namespace shardkeep::detail
