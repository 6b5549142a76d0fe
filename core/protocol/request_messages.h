// What ranks and the coordinator say to each other about one request, in the order of its life.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/error.h"
#include "protocol/spec.h"

namespace shardkeep {

// From a rank that calls. Ignored unless it has seen the latest request, which may be the one that
// it wants.
struct OpenRequest {
  std::uint64_t latest_seen = 0;
  Spec spec;
  SHARDKEEP_FIELDS(latest_seen, spec)
};

// To all ranks.
struct NewRequest {
  Spec spec;
  SHARDKEEP_FIELDS(spec)
};

// From a rank: it knows of a lazy request. From the coordinator: all ranks do.
struct RequestKnown {};

// A rank's part in a round is the payload.
struct RoundReport {
  bool is_last = false;
  std::optional<Counts> counts;  // in the first round
  SHARDKEEP_FIELDS(is_last, counts)
};

// From the coordinator to rank 0, once it has all of those. Most ranks report the same, so each
// payload is there once.
struct AllReports {
  Names payloads;
  std::vector<std::uint32_t> payload_of_rank;
  SHARDKEEP_FIELDS(payloads, payload_of_rank)
};

// Rank 0's answer to a round is the payload.
struct RoundDecision {
  bool is_last = false;
  SHARDKEEP_FIELDS(is_last)
};

// From the coordinator: the fewest collectives of any ready rank, or with no request, of any
// closing one.
struct CollectiveFloor {
  Counts counts;
  SHARDKEEP_FIELDS(counts)
};

// From the coordinator: whom the request waits for, or with no request, the closing.
struct WaitNotice {
  std::string text;
  SHARDKEEP_FIELDS(text)
};

// Pieces of tensors, whose bytes are the payload.
struct TensorPieces {
  struct Piece {
    std::string tensor;
    std::vector<std::int64_t> offsets;
    std::vector<std::int64_t> sizes;
    SHARDKEEP_FIELDS(tensor, offsets, sizes)
  };
  std::vector<int> to;
  std::vector<Piece> pieces;
  SHARDKEEP_FIELDS(to, pieces)
};

// Ends the request on all ranks.
struct Failure {
  std::uint32_t code = 0;
  std::string text;

  static Failure of(const Error& error) { return {error.code(), error.what()}; }
  Error error() const { return {code, "{}", text}; }
  SHARDKEEP_FIELDS(code, text)
};

}  // namespace shardkeep
