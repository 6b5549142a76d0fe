#pragma once

#include "pretrained/weight_set.h"

namespace shardkeep {

// Says which tensors look like what is saved from a sharded model without gathering it.
Names find_ungathered(const WeightSet& set);

}  // namespace shardkeep
