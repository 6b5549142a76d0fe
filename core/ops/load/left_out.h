// Whether the frozen weights that a checkpoint leaves out are the ones that it was saved with.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "base/fields.h"
#include "state/state.h"

namespace shardkeep {

// A weight's checksum is the sum of those of its pieces, however it is cut.
struct PieceSum {
  std::string place;        // the same for replicas
  std::uint64_t own = 0;    // of this rank's piece
  std::uint64_t saved = 0;  // of the whole weight
  SHARDKEEP_FIELDS(place, own, saved)
};
using PieceSums = std::vector<std::pair<std::string, PieceSum>>;  // with the weights' names

// Takes them out of a destination, which has them as its value "@sums".
PieceSums take_piece_sums(Object& destination);

// Throws an Error with SK_ERROR_MISMATCH for the weights whose pieces do not add up.
void check_piece_sums(const std::vector<PieceSums>& by_rank);

}  // namespace shardkeep
