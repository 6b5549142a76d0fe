// What ranks and the coordinator say to each other outside any request.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "base/fields.h"
#include "protocol/counts.h"

namespace shardkeep {

// From the coordinator: all ranks have reached it. From a rank: it has heard so.
struct Welcome {};

// For rank 0 to log.
struct JobWarning {
  std::string text;
  SHARDKEEP_FIELDS(text)
};

// From a rank: let all save soon. The coordinator then asks each for a TurnOffer.
struct SaveProposal {
  std::string stop;  // why the job then ends, if it does
  SHARDKEEP_FIELDS(stop)
};

struct TurnPoll {
  std::uint64_t number = 0;
  SHARDKEEP_FIELDS(number)
};

// The first turn at which this rank can still save.
struct TurnOffer {
  std::uint64_t poll = 0;
  std::int64_t turn = 0;
  SHARDKEEP_FIELDS(poll, turn)
};

struct AgreedTurn {
  std::int64_t turn = 0;
  std::string stop;
  SHARDKEEP_FIELDS(turn, stop)
};

struct NoAgreedTurn {
  std::string why;
  SHARDKEEP_FIELDS(why)
};

// From a rank whose script has dropped its keeper. From the coordinator: no rank needs it.
struct KeeperDropped {};

// This rank will open no more requests.
struct Closing {
  Counts counts;
  SHARDKEEP_FIELDS(counts)
};

// This rank is in a collective that a closing rank has not entered.
struct Stuck {};

// Closing ranks need wait no longer.
struct Dismissal {
  std::optional<std::string> warning;
  SHARDKEEP_FIELDS(warning)
};

// From a relay to its ranks, while it does not hear the coordinator.
struct RelayHere {};

// From a relay, for ranks whose connections to it have closed.
struct Disconnected {};

// This rank's keeper is gone. From the coordinator or a relay: that of its rank is.
struct Farewell {
  std::string failure;  // empty after a normal close
  SHARDKEEP_FIELDS(failure)
};

}  // namespace shardkeep
