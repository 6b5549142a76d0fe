// A c10d group that stops at its gates, and leaves all else to another. A backend has no hooks.
#pragma once

#include "gate/gates.h"
#include "shardkeep/libtorch/world.hpp"

namespace shardkeep::detail {

Group make_gated(Group inner, std::shared_ptr<Gates> gates, Gates::OfGroup& own, at::Device device);

// In seconds; 0 if its backend does not tell.
double timeout_of(const Group& group);

}  // namespace shardkeep::detail
