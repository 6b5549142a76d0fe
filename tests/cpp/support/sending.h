#pragma once

#include "coordinator/routes.h"

namespace shardkeep {

// For a coordinator to which every rank is connected itself.
inline SendToRanks one_by_one(int ranks, Routes::Send send) {
  return std::bind_front(&Routes::send,
                         std::make_shared<Routes>(std::vector(ranks, kNoRelay), std::move(send)));
}

}  // namespace shardkeep
