// Which data files have the pieces of each tensor, so that a reader opens only those that it needs.
// A list of pieces would grow with the tensors times the ranks. But most tensors are cut as others
// are, and into even runs.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "base/json.h"
#include "state/state.h"

namespace shardkeep {

// Pieces of equal sizes that follow each other along one dimension, and whose ranks are evenly
// spaced.
struct PieceRun {
  std::string part;  // of each rank's files
  std::int64_t rank = 0;
  Box box;  // of that rank's piece
  std::int64_t count = 1;
  std::int64_t along = 0;
  std::int64_t rank_step = 0;

  // The first piece that shares an element with `wanted`, and the one after the last.
  std::pair<std::int64_t, std::int64_t> find(const Box& wanted) const;
};

struct Tiling {
  std::vector<std::uint32_t> tensors;  // positions in the manifest's
  std::vector<PieceRun> runs;
};

// Takes runs of one piece each, all of one tensor, and makes as few of them as it readily can.
std::vector<PieceRun> join_runs(std::vector<PieceRun> pieces);

Json encode_tiling(const Tiling& tiling);
// Throws an Error with SK_ERROR_DAMAGED unless it lies within those tensors and ranks.
Tiling decode_tiling(const Json& json, const std::vector<TensorInfo>& tensors, int ranks);

}  // namespace shardkeep
