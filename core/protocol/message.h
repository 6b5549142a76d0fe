// What ranks and the coordinator say to each other. docs/architecture.md has the protocol.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "base/json.h"
#include "protocol/counts.h"

namespace shardkeep {

enum class MessageType : std::uint8_t {
  // Both ways.
  kHeartbeat,  // from a rank: its Heartbeat
  kArmed,      // this rank knows of a lazy request; from the coordinator: all ranks do
  kDecision,   // rank 0's answer to a round, in the payload: {last}
  kData,       // pieces of tensors, in the payload: {to, pieces}
  kFile,       // an operation on another rank's files, or its result: {to, ...}
  kFail,       // ends a request: {code, message}
  kLeave,      // this rank's keeper is gone; from the coordinator: rank 0's is: {failure}
  kWelcome,    // from the coordinator: all ranks have reached it; from a rank: it has heard so
  kPropose,    // let all ranks save soon, and with a reason stop: {stop}
  // From a rank.
  kOpen,     // {seen, goal, least_timeout, spec}
  kReport,   // this rank's part of a round, in the payload: {last, counts}; rank 0 gets {rank}
  kClosing,  // this rank will open no more requests: {counts}
  kStuck,    // this rank is in a collective that a closing rank has not entered
  kOffer,    // the first turn at which this rank can still save: {turn}
  // From the coordinator.
  kAnnounce,  // a new request: {spec}
  kFloor,     // the fewest collectives of any ready rank, or with request 0 closing one: {counts}
  kNotice,    // whom a request, or with request 0 the closing, waits for: {text}
  kWarning,   // for rank 0 to log: {text}
  kAgreed,    // the answer to proposals: {turn, stop}, or {failure}
  kFinish,    // closing ranks need wait no longer: {warning}
  // From a rank whose script has dropped its keeper. From the coordinator: no rank needs it.
  kDropped,
  // Of replicated weights; see protocol/replica_messages.h.
  kTrackedOptimizers,
  kReplicas,
  kReplicaVerdict,
  // Of gates; see protocol/gate_messages.h.
  kHostReached,
  kSurvey,
  kHostCounters,
  kPermits,
  kMissingRanks,
};

inline bool concerns_gates(MessageType type) { return type >= MessageType::kHostReached; }

struct Message {
  MessageType type = MessageType::kHeartbeat;
  std::uint64_t request = 0;
  Json fields = Json::object();
  // Opaque to the coordinator, and shared among the copies that it sends on.
  std::shared_ptr<const std::string> payload;
};

// For the structs in protocol/, which name their own type.
template <typename Content>
Message message_with(const Content& content) {
  return {Content::kType, 0, content};
}

inline std::shared_ptr<const std::string> make_payload(std::string bytes) {
  return std::make_shared<const std::string>(std::move(bytes));
}

// All of a message but its payload. Decoding throws on bytes that are none.
std::string encode_head(const Message& message);
Message decode_head(std::string_view bytes);

// Liveness. Both sides count only time in which they ran themselves, so that a job that is
// suspended as a whole does not wake to find all of its ranks dead.
inline constexpr double kHeartbeatSeconds = 0.25;
inline constexpr double kSilenceSeconds = 8;

}  // namespace shardkeep
