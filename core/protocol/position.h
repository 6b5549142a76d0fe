#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "base/fields.h"

namespace shardkeep {

// Of a rank in its training. Equal on all ranks between the same two steps.
struct Position {
  std::int64_t loads = 0;
  std::map<std::string, std::int64_t> steps;  // by optimizer

  bool operator==(const Position&) const = default;
  SHARDKEEP_FIELDS(loads, steps)
};

}  // namespace shardkeep
