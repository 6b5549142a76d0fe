// What hosts and the coordinator say to each other about gates. One rank speaks for its host.
#pragma once

#include <cstdint>
#include <vector>

#include "protocol/message.h"
#include "protocol/waits.h"

namespace shardkeep {

// All of a group's members on this host have reached `count` of its collectives.
struct HostReached {
  static constexpr MessageType kType = MessageType::kHostReached;
  std::uint64_t group = 0;
  std::int64_t count = 0;
  std::int32_t members_here = 0;
  std::int32_t members = 0;
};

// From a host where a rank has waited for a while; from the coordinator, to every host.
struct Survey {
  static constexpr MessageType kType = MessageType::kSurvey;
};

// A host's answer to that.
struct HostCounters {
  static constexpr MessageType kType = MessageType::kHostCounters;
  std::vector<RankCounters> ranks;
};

struct Permits {
  static constexpr MessageType kType = MessageType::kPermits;
  struct Permit {
    int rank = -1;  // all of the host's, if negative
    std::uint64_t group = 0;
    std::int64_t count = 0;
  };
  std::vector<Permit> permits;
};

// From a rank whose wait is over, with no ranks; from the coordinator, with those that it was for.
struct MissingRanks {
  static constexpr MessageType kType = MessageType::kMissingRanks;
  Counter counter;
  std::vector<int> ranks;
};

// These throw on fields that are malformed.
void to_json(Json& json, const HostReached& message);
void from_json(const Json& json, HostReached& message);
void to_json(Json& json, const Survey& message);
void to_json(Json& json, const HostCounters& message);
void from_json(const Json& json, HostCounters& message);
void to_json(Json& json, const Permits& message);
void from_json(const Json& json, Permits& message);
void to_json(Json& json, const MissingRanks& message);
void from_json(const Json& json, MissingRanks& message);

}  // namespace shardkeep
