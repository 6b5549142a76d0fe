// The coordinator's connections. It has one for each rank on its own host, and one for each other
// host: with that host's relay, or with a rank that is alone there.
#pragma once

#include <functional>
#include <vector>

#include "protocol/message.h"

namespace shardkeep {

// Returns those of the ranks that are not connected.
using SendToRanks = std::function<RankSet(const RankSet& ranks, const Message&)>;

// For one thread.
class Routes {
 public:
  // A connection is known by the rank that has made it. False if that is not connected.
  using Send = std::function<bool(int connection, const Message&)>;

  // `relays` has for each rank the one whose relay it speaks through, or kNoRelay.
  Routes(std::vector<int> relays, Send send);

  RankSet send(const RankSet& ranks, Message message);
  // The ranks for which the coordinator is to get it. Throws if a relay speaks for a stranger.
  std::vector<int> find_senders(int connection, const Message& message);

 private:
  const std::vector<int> relays_;
  const Send send_;
  std::vector<bool> is_disconnected_;  // from its relay, by rank
};

}  // namespace shardkeep
