#include "state/coverage.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <random>
#include <set>

#include "base/text.h"

namespace shardkeep {
namespace {

constexpr std::int64_t kPairsPerBox = 256;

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
    for (const OwnedBox& piece : boxes) cuts.insert(cuts.end(), piece.box.offsets[d]);
    if (cuts.size() > most) std::tie(best, most) = std::pair(d, cuts.size());
  }
  return best;
}

bool share_elements(const Box& a, const Box& b) {
  for (std::size_t d = 0; d < a.sizes.size(); ++d) {
    if (a.offsets[d] >= b.offsets[d] + b.sizes[d] || b.offsets[d] >= a.offsets[d] + a.sizes[d]) {
      return false;
    }
  }
  return true;
}

// Compares pairs until it has used up `budget`, which is then negative.
std::optional<std::string> find_overlap(std::vector<OwnedBox>& boxes, std::size_t ndim,
                                        std::int64_t& budget) {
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
      if (--budget < 0) return std::nullopt;
      if (share_elements(boxes[i].box, boxes[j].box)) return overlap(boxes[i], boxes[j]);
    }
  }
  return std::nullopt;
}

// Gives each cut a random number, and each box the product over its dimensions of the difference
// between those of its ends. The products of boxes that tile `whole` add up to its own. For any
// others the two sides are different polynomials, which agree with a chance below 2^-54.
bool is_tiled_by(const Box& whole, const std::vector<OwnedBox>& boxes) {
  constexpr std::uint64_t kPrime = (std::uint64_t{1} << 61) - 1;
  std::random_device entropy;
  std::seed_seq seed{entropy(), entropy(), entropy(), entropy()};
  std::mt19937_64 random(seed);
  std::vector<std::map<std::int64_t, std::uint64_t>> cuts(whole.sizes.size());
  const auto number_at = [&](std::size_t d, std::int64_t cut) {
    return cuts[d].try_emplace(cut, random() % kPrime).first->second;
  };
  const auto product_of = [&](const Box& box) {
    __uint128_t product = 1;
    for (std::size_t d = 0; d < cuts.size(); ++d) {
      const std::uint64_t begin = number_at(d, box.offsets[d]);
      product = product * (number_at(d, box.offsets[d] + box.sizes[d]) + kPrime - begin) % kPrime;
    }
    return static_cast<std::uint64_t>(product);
  };
  std::uint64_t sum = 0;
  for (const OwnedBox& piece : boxes) sum = (sum + product_of(piece.box)) % kPrime;
  return sum == product_of(whole);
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
  // Boxes can be arranged so that nearly every pair must be compared.
  std::int64_t budget = volume == whole.volume() ? kPairsPerBox * std::ssize(boxes) : INT64_MAX;
  if (auto overlap = find_overlap(boxes, shape.size(), budget)) return overlap;
  if (budget < 0) {
    if (is_tiled_by(whole, boxes)) return std::nullopt;
    return fmt::format("its {} pieces overlap or leave a gap", boxes.size());
  }

  std::int64_t covered = 0;
  for (const OwnedBox& piece : boxes) covered += piece.box.volume();
  if (covered == volume) return std::nullopt;
  Names pieces;
  for (const OwnedBox& piece : boxes) pieces.push_back(show(piece));
  return fmt::format("the pieces leave a gap: they cover {} of {} elements (pieces: {})", covered,
                     volume, list_names(pieces, 4));
}

}  // namespace shardkeep
