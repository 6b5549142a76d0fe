// Boxes: the rectangular parts of a tensor that pieces are made of.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <numeric>
#include <vector>

namespace shardkeep {

using Shape = std::vector<std::int64_t>;

inline std::int64_t element_count(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies<>());
}

inline Shape row_major_strides(const Shape& shape) {
  Shape strides(shape.size(), 1);
  for (std::size_t d = shape.size(); d-- > 1;) strides[d - 1] = strides[d] * shape[d];
  return strides;
}

// A scalar's box has no dimensions and one element.
struct Box {
  Shape offsets;
  Shape sizes;

  static Box whole(const Shape& shape) { return {Shape(shape.size(), 0), shape}; }
  std::int64_t volume() const { return element_count(sizes); }
  bool operator==(const Box&) const = default;
};

// Has volume 0 if the boxes, which have as many dimensions, share no element.
inline Box intersect(const Box& a, const Box& b) {
  Box shared = a;
  for (std::size_t d = 0; d < a.sizes.size(); ++d) {
    shared.offsets[d] = std::max(a.offsets[d], b.offsets[d]);
    const auto end = std::min(a.offsets[d] + a.sizes[d], b.offsets[d] + b.sizes[d]);
    shared.sizes[d] = std::max<std::int64_t>(0, end - shared.offsets[d]);
  }
  return shared;
}

// Safe on any numbers in `inner`, so it can vet untrusted ones.
inline bool contains(const Box& outer, const Box& inner) {
  const std::size_t ndim = outer.sizes.size();
  if (inner.offsets.size() != ndim || inner.sizes.size() != ndim) return false;
  for (std::size_t d = 0; d < ndim; ++d) {
    if (inner.offsets[d] < outer.offsets[d] || inner.sizes[d] < 0 ||
        inner.sizes[d] > outer.sizes[d] ||
        inner.offsets[d] - outer.offsets[d] > outer.sizes[d] - inner.sizes[d]) {
      return false;
    }
  }
  return true;
}

// Cuts `count` elements of `box`, from `begin` on in row-major order, into at most 2 * ndim - 1
// boxes, in that order.
inline std::vector<Box> cut_flat_range(const Box& box, std::int64_t begin, std::int64_t count) {
  if (box.sizes.empty()) return count > 0 ? std::vector<Box>{box} : std::vector<Box>{};
  const Shape strides = row_major_strides(box.sizes);
  std::vector<Box> boxes;
  while (count > 0) {
    // The outermost dimension along which at least one whole slice fits.
    std::size_t along = 0;
    while (begin % strides[along] != 0 || count < strides[along]) ++along;
    Box cut = box;
    for (std::size_t d = 0; d <= along; ++d) {
      const std::int64_t index = begin / strides[d] % box.sizes[d];
      cut.offsets[d] += index;
      cut.sizes[d] = d < along ? 1 : std::min(count / strides[d], box.sizes[d] - index);
    }
    begin += cut.volume();
    count -= cut.volume();
    boxes.push_back(std::move(cut));
  }
  return boxes;
}

}  // namespace shardkeep
