#include "ops/load/left_out.h"

#include <set>

#include "base/text.h"
#include "state/index.h"

namespace shardkeep {

PieceSums take_piece_sums(Object& destination) {
  const auto given =
      std::ranges::find(destination.values, destination.name + "/@sums", &Value::name);
  if (given == destination.values.end()) return {};
  PieceSums sums;
  for (const Json& row : parse_value(*given)) {
    const Json& sum = row.at(1);
    sums.emplace_back(row.at(0), PieceSum{sum.at(0), sum.at(1), sum.at(2)});
  }
  destination.values.erase(given);
  return sums;
}

void check_piece_sums(const std::vector<PieceSums>& by_rank) {
  std::map<std::string, std::uint64_t> rests;
  // Replicas that differ are both added, and so show too.
  std::set<std::tuple<std::string, std::string, std::uint64_t>> added;
  for (const PieceSums& sums : by_rank) {
    for (const auto& [name, piece] : sums) {
      std::uint64_t& rest = rests.try_emplace(name, piece.saved).first->second;
      if (added.emplace(name, piece.place, piece.own).second) rest -= piece.own;
    }
  }
  std::erase_if(rests, [](const auto& rest) { return rest.second == 0; });
  if (rests.empty()) return;
  const std::string object(object_of(rests.begin()->first));
  Names keys;
  for (const auto& [name, rest] : rests) {
    if (object_of(name) == object) keys.emplace_back(key_of(name));
  }
  throw Error(SK_ERROR_MISMATCH,
              "the checkpoint leaves out the frozen weights of {}, and here they have other values "
              "than in the job that saved it: {}. Load the same base model, and if some of its "
              "weights are random, use the same seed",
              show_object(object), list_names(keys));
}

}  // namespace shardkeep
