#include "format/tilings.h"

#include <algorithm>

namespace shardkeep {
namespace {

std::size_t find_most_cut_dimension(const std::vector<PieceRun>& pieces) {
  std::pair<std::ptrdiff_t, std::size_t> best;
  for (std::size_t d = 0; d < pieces.front().box.offsets.size(); ++d) {
    Shape cuts;
    for (const PieceRun& piece : pieces) cuts.push_back(piece.box.offsets[d]);
    std::ranges::sort(cuts);
    const std::ptrdiff_t distinct = std::unique(cuts.begin(), cuts.end()) - cuts.begin();
    if (distinct > best.first) best = {distinct, d};
  }
  return best.second;
}

bool extend(PieceRun& run, const PieceRun& piece, std::size_t along) {
  const std::int64_t step = run.count == 1 ? piece.rank - run.rank : run.rank_step;
  if (piece.part != run.part || piece.box.sizes != run.box.sizes ||
      piece.rank != run.rank + run.count * step) {
    return false;
  }
  for (std::size_t d = 0; d < run.box.sizes.size(); ++d) {
    const std::int64_t passed = d == along ? run.count * run.box.sizes[d] : 0;
    if (piece.box.offsets[d] != run.box.offsets[d] + passed) return false;
  }
  ++run.count;
  run.along = static_cast<std::int64_t>(along);
  run.rank_step = step;
  return true;
}

bool fits(const PieceRun& run, const Shape& shape, int ranks) {
  if (!contains(Box::whole(shape), run.box) || run.box.volume() == 0 || run.rank < 0 ||
      run.rank >= ranks || run.count < 1) {
    return false;
  }
  if (run.count == 1) return run.along == 0 && run.rank_step == 0;
  if (run.along < 0 || run.along >= std::ssize(shape)) return false;
  const std::int64_t room =
      (shape[run.along] - run.box.offsets[run.along]) / run.box.sizes[run.along];
  const __int128_t last = run.rank + __int128_t{run.count - 1} * run.rank_step;
  return run.count <= room && last >= 0 && last < ranks;
}

}  // namespace

std::pair<std::int64_t, std::int64_t> PieceRun::find(const Box& wanted) const {
  std::pair<std::int64_t, std::int64_t> found(0, count);
  for (std::int64_t d = 0; d < std::ssize(box.sizes); ++d) {
    const std::int64_t size = box.sizes[d];
    const std::int64_t begin = std::max<std::int64_t>(0, wanted.offsets[d] - box.offsets[d]);
    const std::int64_t end = std::min((d == along ? count : 1) * size,
                                      wanted.offsets[d] + wanted.sizes[d] - box.offsets[d]);
    if (begin >= end) return {0, 0};
    if (d == along) found = {begin / size, (end + size - 1) / size};
  }
  return found;
}

std::vector<PieceRun> join_runs(std::vector<PieceRun> pieces) {
  if (pieces.size() < 2) return pieces;
  const std::size_t along = find_most_cut_dimension(pieces);
  std::ranges::sort(pieces, [&](const PieceRun& a, const PieceRun& b) {
    for (std::size_t d = 0; d < a.box.offsets.size(); ++d) {
      if (d != along && a.box.offsets[d] != b.box.offsets[d])
        return a.box.offsets[d] < b.box.offsets[d];
    }
    return a.box.offsets[along] < b.box.offsets[along];
  });
  std::vector<PieceRun> runs;
  for (PieceRun& piece : pieces) {
    if (runs.empty() || !extend(runs.back(), piece, along)) runs.push_back(std::move(piece));
  }
  return runs;
}

Json encode_tiling(const Tiling& tiling) {
  Json runs = Json::array();
  for (const auto& [part, rank, box, count, along, rank_step] : tiling.runs) {
    Json& row = runs.emplace_back(Json::array({part, rank, box.offsets, box.sizes}));
    if (count > 1) row.insert(row.end(), {count, along, rank_step});
  }
  return {{"runs", std::move(runs)}, {"tensors", tiling.tensors}};
}

Tiling decode_tiling(const Json& json, const std::vector<TensorInfo>& tensors, int ranks) {
  const auto require = [](bool holds) {
    if (!holds) throw Error(SK_ERROR_DAMAGED, "it has an impossible tiling");
  };
  Tiling tiling{json.at("tensors")};
  require(!tiling.tensors.empty() && std::ranges::max(tiling.tensors) < tensors.size());
  const Shape& shape = tensors[tiling.tensors.front()].shape;
  for (const std::uint32_t position : tiling.tensors) require(tensors[position].shape == shape);
  for (const Json& row : json.at("runs")) {
    PieceRun& run =
        tiling.runs.emplace_back(PieceRun{row.at(0), row.at(1), {row.at(2), row.at(3)}});
    if (row.size() > 4) {
      run.count = row.at(4);
      run.along = row.at(5);
      run.rank_step = row.at(6);
    }
    require(fits(run, shape, ranks));
  }
  return tiling;
}

}  // namespace shardkeep
