// The helper that comes with the plugin template.
#include <gtest/gtest.h>

#include "../../../sdk/template/flat_range.h"
#include "shardkeep/box.hpp"

namespace shardkeep {
namespace {

TEST(Template, CutsEachFlatRangeAsTheCppHelpersDo) {
  static std::vector<std::pair<Shape, Shape>> added;
  const sk_host host{.add_piece = [](sk_plan*, std::uint64_t, const std::int64_t* offsets,
                                     const std::int64_t* sizes) {
    added.emplace_back(Shape(offsets, offsets + 3), Shape(sizes, sizes + 3));
  }};
  const Shape shape{3, 4, 2};
  sk_tensor tensor{.flags = SK_TENSOR_FLAT, .ndim = 3, .shape = shape.data()};
  for (std::int64_t begin = 0; begin < 24; ++begin) {
    for (std::int64_t count = 0; begin + count <= 24; ++count) {
      std::vector<std::pair<Shape, Shape>> expected;
      for (const Box& box : cut_flat_range(Box::whole(shape), begin, count)) {
        expected.emplace_back(box.offsets, box.sizes);
      }
      added.clear();
      tensor.flat_begin = begin;
      tensor.flat_count = count;
      add_held(&host, nullptr, 0, &tensor);
      EXPECT_EQ(added, expected) << begin << " " << count;
    }
  }
}

}  // namespace
}  // namespace shardkeep
