#include "ops/save/bundling.h"

#include "format/bundle.h"

namespace shardkeep {
namespace {

using PlacesByRank = std::vector<std::vector<std::uint64_t>>;

// In the order that the manifest will have.
PlacesByRank place_files_of_ranks(const std::vector<WrittenFiles>& by_rank) {
  WrittenFiles all;
  for (const WrittenFiles& files : by_rank) all.insert(all.end(), files.begin(), files.end());
  const std::vector<std::uint64_t> offsets = place_in_bundle(all);
  PlacesByRank places;
  auto next = offsets.begin();
  for (const WrittenFiles& files : by_rank) {
    places.emplace_back(next, next + std::ssize(files));
    next += std::ssize(files);
  }
  return places;
}

}  // namespace

WrittenFiles share_bundle(Rounds& rounds, const FileSet& staging, std::vector<DataFile>& files) {
  WrittenFiles records = name_files(files, staging.id, rounds.rank());
  const PlacesByRank places = rounds.decide(records, place_files_of_ranks);
  move_into_bundle(files, staging.directory, places[rounds.rank()]);
  return records;
}

}  // namespace shardkeep
