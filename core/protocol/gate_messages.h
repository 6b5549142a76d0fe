// What hosts and the coordinator say to each other about gates. One rank speaks for its host.
#pragma once

#include <cstdint>
#include <vector>

#include "base/fields.h"
#include "protocol/waits.h"

namespace shardkeep {

// All of a group's members on this host have reached `count` of its collectives.
struct HostReached {
  std::uint64_t group = 0;
  std::int64_t count = 0;
  std::int32_t members_here = 0;
  std::int32_t members = 0;
  SHARDKEEP_FIELDS(group, count, members_here, members)
};

// From a host where a rank has waited for a while; from the coordinator, to every host.
struct CountersQuery {};

// A host's answer to that.
struct HostCounters {
  std::vector<RankCounters> ranks;
  SHARDKEEP_FIELDS(ranks)
};

struct Permits {
  struct Permit {
    int rank = -1;  // all of the host's, if negative
    std::uint64_t group = 0;
    std::int64_t count = 0;
    SHARDKEEP_FIELDS(rank, group, count)
  };
  std::vector<Permit> permits;
  SHARDKEEP_FIELDS(permits)
};

// From a rank whose wait is over, with no ranks; from the coordinator, with those that it was for.
struct MissingRanks {
  Counter counter;
  std::vector<int> ranks;
  SHARDKEEP_FIELDS(counter, ranks)
};

}  // namespace shardkeep
