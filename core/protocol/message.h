// What ranks and the coordinator say to each other. docs/internals/architecture.md has the
// protocol.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <string>
#include <variant>

#include "base/rank_set.h"
#include "protocol/file_messages.h"
#include "protocol/gate_messages.h"
#include "protocol/heartbeat.h"
#include "protocol/job_messages.h"
#include "protocol/replica_messages.h"
#include "protocol/request_messages.h"

namespace shardkeep {

// Opaque to the coordinator, and shared among the copies that it sends on.
using Payload = std::shared_ptr<const std::string>;

inline Payload make_payload(std::string bytes) {
  return std::make_shared<const std::string>(std::move(bytes));
}

// For a rank that is connected to the coordinator itself.
inline constexpr int kNoRelay = -1;

// The coordinator's heartbeat.
struct StillHere {};

struct Message {
  using Content =
      std::variant<StillHere, Heartbeat, Welcome, JobWarning, SaveProposal, TurnPoll, TurnOffer,
                   AgreedTurn, NoAgreedTurn, KeeperDropped, Closing, Stuck, Dismissal, RelayHere,
                   Disconnected, Farewell, OpenRequest, NewRequest, RequestKnown, RoundReport,
                   AllReports, RoundDecision, CollectiveFloor, WaitNotice, TensorPieces, Failure,
                   FileCall, FileReply, TrackedModels, SplitModels, TrackedOptimizers, Replicas,
                   ReplicaVerdict, HostReached, CountersQuery, HostCounters, Permits, MissingRanks>;

  Content content;
  std::uint64_t request = 0;
  Payload payload;
  RankSet ranks;  // between a relay and the coordinator: whom it is from, or for

  std::string_view bytes() const { return payload ? *payload : std::string_view(); }

  template <typename... Kinds>
  bool is() const {
    return (std::holds_alternative<Kinds>(content) || ...);
  }
  // Throws if it is of another kind.
  template <typename Kind>
  const Kind& as() const {
    return std::get<Kind>(content);
  }
  bool concerns_gates() const {
    return is<HostReached, CountersQuery, HostCounters, Permits, MissingRanks>();
  }

  // Calls the handler that takes the content.
  template <typename... Handlers>
  void visit(const Handlers&... handlers) const {
    struct All : Handlers... {
      using Handlers::operator()...;
    };
    std::visit(All{handlers...}, content);
  }
};

// All of a message but its payload. Decoding throws on bytes that are none.
std::string encode_head(const Message& message);
Message decode_head(std::string_view bytes);

// Liveness. Both sides count only time in which they ran themselves, so that a job that is
// suspended as a whole does not wake to find all of its ranks dead.
inline constexpr double kHeartbeatSeconds = 0.25;
inline constexpr double kSilenceSeconds = 8;

// They are rarer among many hosts, or they would take up most of a core of rank 0's.
inline double heartbeat_seconds_among(std::size_t hosts) {
  return std::clamp(static_cast<double>(hosts) / 512, kHeartbeatSeconds, 1.0);
}

}  // namespace shardkeep
