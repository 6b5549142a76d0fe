// The one use of the trainer's collectives: finding the coordinator.
#pragma once

#include <optional>

#include "base/error.h"
#include "config/config.h"
#include "gate/gate.h"
#include "net/socket_loop.h"
#include "trainer/trainer.h"

namespace shardkeep {

// Where a rank is, as far as its paths go.
struct RankPaths {
  int host = 0;  // the lowest rank on it
  Path own_start;
  Path first_start;  // the working directories in which this rank and rank 0 began

  // Absolute, with no links resolved. On another host, a relative path means what it does on rank
  // 0's, where saves are written.
  Path spell(const Path& given) const;
  // The same, with links resolved if they are those that rank 0 sees.
  Path locate(const Path& given) const;
};

struct JobSetup {
  Address address;           // of the coordinator, or of this rank's relay
  std::string tcp_endpoint;  // rank 0's, if this rank is on another host
  // On rank 0 and on a rank that has a relay. It is not started.
  std::unique_ptr<SocketLoop> listener;
  Path checkpoint_dir;  // rank 0's
  Path local_dir;       // likewise
  RankPaths home;
  double heartbeat_seconds = kHeartbeatSeconds;
  RankSet ranks_on_host;
  std::vector<std::uint32_t> hosts;  // by rank; they count from 0
  std::vector<int> relays;           // as for Routes
  // For each rank, the lowest one that it can share memory with.
  std::vector<int> gate_hosts;
  std::unique_ptr<SharedCounters> counters;  // if the trainer has gates
};

// Before it is known how many ranks are on rank 0's host, that rank makes room for so many.
inline constexpr int kMostConnectionsAtFirst = 64;

// All ranks. One that could not set itself up passes its `failure`, so that no other waits for it.
// Throws on every rank if any failed, or if they differ in a setting that they must share. Listens
// on the network only if the ranks are on several hosts.
JobSetup agree_on_terms(const Trainer& trainer, const Config& config, std::optional<Error> failure);

}  // namespace shardkeep
