#include <algorithm>

#include "shardkeep/planning.hpp"
#include "state/abi_state.h"
#include "state/copy.h"
#include "state/coverage.h"
#include "support/support.h"

namespace shardkeep {
namespace {

Box random_box(Dice& dice, const Shape& shape) {
  Box box = Box::whole(shape);
  for (std::size_t d = 0; d < shape.size(); ++d) {
    box.offsets[d] = dice.roll(0, shape[d] - 1);
    box.sizes[d] = dice.roll(1, shape[d] - box.offsets[d]);
  }
  return box;
}

TEST(CutFlatRange, GivesExactlyTheRangeInOrder) {
  Dice dice;
  for (int trial = 0; trial < 2000; ++trial) {
    const Shape shape = dice.shape();
    const std::int64_t begin = dice.roll(0, element_count(shape));
    const std::int64_t count = dice.roll(0, element_count(shape) - begin);
    const std::vector<Box> boxes = cut_flat_range(Box::whole(shape), begin, count);
    std::vector<std::int64_t> found;
    for (const Box& box : boxes) {
      for (const std::int64_t position : positions(shape, box)) found.push_back(position);
    }
    ASSERT_EQ(found, counting(begin, count)) << show_shape(shape);
    ASSERT_LE(std::ssize(boxes), std::max<std::int64_t>(1, 2 * std::ssize(shape) - 1));
  }
}

TEST(Contains, IsNotFooledByOverflow) {
  EXPECT_FALSE(contains(Box::whole({4}), {{INT64_MAX}, {2}}));
  EXPECT_FALSE(contains(Box::whole({4}), {{2}, {INT64_MAX}}));
  EXPECT_FALSE(contains(Box::whole({4}), {{INT64_MIN}, {1}}));
  EXPECT_FALSE(contains(Box::whole({4}), {{0, 0}, {1, 1}}));
  EXPECT_TRUE(contains(Box::whole({4}), {{3}, {1}}));
}

TEST(ShareOfReplicas, CoversEachElementOnceAndBalances) {
  Dice dice;
  for (int trial = 0; trial < 300; ++trial) {
    std::vector<Shape> shapes(dice.roll(1, 6));
    std::int64_t longest_row = 1;
    for (Shape& shape : shapes) {
      shape = dice.shape(0);
      if (!shape.empty()) longest_row = std::max(longest_row, row_major_strides(shape)[0]);
    }
    const auto replicas = static_cast<std::uint32_t>(dice.roll(1, 7));
    std::vector<std::vector<std::int64_t>> written(shapes.size());
    std::int64_t total = 0;
    std::int64_t most = 0;
    for (std::uint32_t replica = 0; replica < replicas; ++replica) {
      Holdings holdings;
      for (const Shape& shape : shapes) {
        holdings.tensors.push_back({.dtype = "U8",
                                    .ndim = static_cast<std::uint32_t>(shape.size()),
                                    .shape = shape.data(),
                                    .replica = replica,
                                    .replicas = replicas});
      }
      const std::int64_t before = total;
      for (const Piece& piece : share_of_replicas(holdings)) {
        for (const auto at : positions(shapes[piece.tensor], piece.box)) {
          written[piece.tensor].push_back(at);
        }
        total += piece.box.volume();
      }
      most = std::max(most, total - before);
    }
    for (std::size_t i = 0; i < shapes.size(); ++i) {
      ASSERT_EQ(written[i], counting(0, element_count(shapes[i])));
    }
    ASSERT_LE(most, total / replicas + longest_row);
  }
}

TEST(Coverage, AgreesWithCountingEachElement) {
  Dice dice;
  int exact = 0;
  for (int trial = 0; trial < 3000; ++trial) {
    const Shape shape = dice.shape();
    const std::int64_t volume = element_count(shape);
    const std::int64_t cut = dice.roll(0, volume);
    std::vector<OwnedBox> boxes;
    for (Box& box : cut_flat_range(Box::whole(shape), cut, volume - cut))
      boxes.push_back({box, ""});
    for (Box& box : cut_flat_range(Box::whole(shape), 0, cut)) boxes.push_back({box, ""});
    if (dice.roll(0, 1) == 0)
      boxes[dice.roll(0, std::ssize(boxes) - 1)].box = random_box(dice, shape);

    std::vector<std::int64_t> covered;
    for (const OwnedBox& piece : boxes) {
      for (const auto at : positions(shape, piece.box)) covered.push_back(at);
    }
    std::sort(covered.begin(), covered.end());
    const bool is_exact = covered == counting(0, volume);
    exact += is_exact ? 1 : 0;
    ASSERT_EQ(!find_coverage_fault(shape, volume, boxes), is_exact);
  }
  EXPECT_GT(exact, 1000);
  EXPECT_LT(exact, 2500);
}

TEST(Coverage, AnOverlapDoesNotMakeUpForAGap) {
  const auto fault = find_coverage_fault({4}, 4, {{{{0}, {2}}, "rank 0"}, {{{1}, {2}}, "rank 1"}});
  EXPECT_EQ(fault, "two pieces overlap: [2] at [0] from rank 0 and [2] at [1] from rank 1");
}

// Rows fill the upper half and columns the lower, so that no sweep can keep them apart.
TEST(Coverage, IsDecidedForTooManyPiecesToCompare) {
  constexpr std::int64_t kSide = 3000;
  std::vector<OwnedBox> tiles;
  for (std::int64_t i = 0; i < kSide; ++i) {
    tiles.push_back({{{i, 0}, {1, kSide}}, ""});
    tiles.push_back({{{kSide, i}, {kSide, 1}}, ""});
  }
  const auto fault = [](const std::vector<OwnedBox>& boxes) {
    return find_coverage_fault({2 * kSide, kSide}, 2 * kSide * kSide, boxes);
  };
  EXPECT_EQ(fault(tiles), std::nullopt);
  tiles.back().box.offsets[1] -= 1;
  EXPECT_EQ(fault(tiles), "its 6000 pieces overlap or leave a gap");
}

TEST(Copy, MovesAnyRangeBetweenAnyStrides) {
  Dice dice;
  for (int trial = 0; trial < 1000; ++trial) {
    const Shape shape = dice.shape();
    const std::int64_t volume = element_count(shape);
    // Column-major memory whose elements are their own row-major positions.
    std::vector<std::int64_t> numbers = counting(0, volume);
    std::vector<std::int64_t> memory(volume);
    View turned = view_of(memory, Box::whole(shape));
    turned.strides = row_major_strides(Shape(shape.rbegin(), shape.rend()));
    std::reverse(turned.strides.begin(), turned.strides.end());
    copy_shared(view_of(numbers, Box::whole(shape)), turned);

    const std::int64_t begin = dice.roll(0, volume - 1);
    const std::int64_t count = dice.roll(1, volume - begin);
    std::vector<std::int64_t> packed(count);
    read_elements(turned, begin, count, reinterpret_cast<std::byte*>(packed.data()));
    ASSERT_EQ(packed, counting(begin, count));

    const Box box = random_box(dice, shape);
    std::vector<std::int64_t> received(box.volume(), -1);
    write_elements(reinterpret_cast<std::byte*>(packed.data()), Box::whole(shape), begin, count,
                   view_of(received, box));
    std::vector<std::int64_t> expected = positions(shape, box);
    std::replace_if(
        expected.begin(), expected.end(),
        [&](std::int64_t at) { return at < begin || at >= begin + count; }, -1);
    ASSERT_EQ(received, expected);
  }
}

TEST(SizedStructs, OneThatIsTooSmallIsRefusedByName) {
  std::array values{make_sized<sk_value>(), make_sized<sk_value>()};
  const sk_object object{
      .struct_size = sizeof object, .name = "a", .values = values.data(), .value_count = 2};
  values[1].struct_size = sizeof(void*);
  EXPECT_THAT([&] { object_from_abi(&object); },
              testing::ThrowsMessage<Error>(HasSubstr("an sk_value has a struct_size of 8")));
  const sk_object unsized{.name = "a"};
  EXPECT_THAT([&] { object_from_abi(&unsized); },
              testing::ThrowsMessage<Error>(HasSubstr("an sk_object has a struct_size of 0")));
}

TEST(SizedStructs, AreReadWhetherTheOtherSideIsOlderOrNewer) {
  struct Newer {
    sk_option known;
    std::int64_t unknown;
  };
  const std::array<Newer, 2> newer{
      {{{sizeof(Newer), 0, "a", "", 1, 0}, 7}, {{sizeof(Newer), 0, "b", "", 2, 0}, 7}}};
  EXPECT_EQ(read_sized_array(&newer[0].known, 2)[1].integer, 2);
  const sk_option older{offsetof(sk_option, real), 0, "a", "", 3, 9.0};
  EXPECT_EQ(read_sized(&older).integer, 3);
  EXPECT_EQ(read_sized(&older).real, 0.0);
}

}  // namespace
}  // namespace shardkeep
