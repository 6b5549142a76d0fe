#include "state/coverage.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "base/text.h"

namespace shardkeep {
namespace {

std::string show(const OwnedBox& piece) {
  return fmt::format("{} at {} from {}", show_shape(piece.box.sizes), show_shape(piece.box.offsets),
                     piece.owner);
}

// The dimension with the most cuts, along which a sweep compares the fewest pairs.
std::size_t most_cut_dimension(const std::vector<OwnedBox>& boxes, std::size_t ndim) {
  std::size_t best = 0;
  std::size_t most = 0;
  for (std::size_t d = 0; d < ndim; ++d) {
    std::set<std::int64_t> cuts;
    for (const OwnedBox& piece : boxes) cuts.insert(piece.box.offsets[d]);
    if (cuts.size() > most) std::tie(best, most) = std::pair(d, cuts.size());
  }
  return best;
}

std::optional<std::string> find_overlap(std::vector<OwnedBox>& boxes, std::size_t ndim) {
  if (boxes.size() < 2) return std::nullopt;
  const auto overlap = [](const OwnedBox& a, const OwnedBox& b) {
    return fmt::format("two pieces overlap: {} and {}", show(a), show(b));
  };
  if (ndim == 0) return overlap(boxes[0], boxes[1]);
  const std::size_t d = most_cut_dimension(boxes, ndim);
  std::stable_sort(boxes.begin(), boxes.end(), [d](const OwnedBox& a, const OwnedBox& b) {
    return a.box.offsets[d] < b.box.offsets[d];
  });
  for (std::size_t i = 0; i < boxes.size(); ++i) {
    const std::int64_t end = boxes[i].box.offsets[d] + boxes[i].box.sizes[d];
    for (std::size_t j = i + 1; j < boxes.size() && boxes[j].box.offsets[d] < end; ++j) {
      if (intersect(boxes[i].box, boxes[j].box).volume() > 0) return overlap(boxes[i], boxes[j]);
    }
  }
  return std::nullopt;
}

}  // namespace

std::optional<std::string> find_coverage_fault(const Shape& shape, std::int64_t volume,
                                               std::vector<OwnedBox> boxes) {
  const Box whole = Box::whole(shape);
  for (const OwnedBox& piece : boxes) {
    if (!contains(whole, piece.box)) {
      return fmt::format("the piece {} lies outside the shape {}", show(piece), show_shape(shape));
    }
  }
  std::erase_if(boxes, [](const OwnedBox& piece) { return piece.box.volume() == 0; });
  if (auto overlap = find_overlap(boxes, shape.size())) return overlap;

  std::int64_t covered = 0;
  for (const OwnedBox& piece : boxes) covered += piece.box.volume();
  if (covered == volume) return std::nullopt;
  Names pieces;
  for (const OwnedBox& piece : boxes) pieces.push_back(show(piece));
  return fmt::format("the pieces leave a gap: they cover {} of {} elements (pieces: {})", covered,
                     volume, list_names(pieces, 4));
}

}  // namespace shardkeep
