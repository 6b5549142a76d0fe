// Tensors that an export makes of stored ones, from records that nobody vouches for.
#include "state/conversion.h"

#include "state/copy.h"
#include "support/support.h"

namespace shardkeep {
namespace {

// "a" counts from 0, and the others from 100.
std::optional<Conversion> conversion_from(const char* json) {
  static const std::array stored{make_tensor_info("a", "I64", {2, 3}, SK_ERROR_CALL),
                                 make_tensor_info("b", "I64", {1, 3}, SK_ERROR_CALL),
                                 make_tensor_info("c", "F32", {1, 3}, SK_ERROR_CALL),
                                 make_tensor_info("large", "I64", {1200, 1000}, SK_ERROR_CALL)};
  return read_conversion(Json::parse(json), [](const std::string& name) -> const TensorInfo* {
    const auto* found = std::ranges::find(stored, name, &TensorInfo::name);
    return found == stored.end() ? nullptr : found;
  });
}

std::vector<std::int64_t> converted_numbers(const char* json) {
  const std::vector<std::byte> bytes = convert(
      conversion_from(json).value_or(Conversion()), sizeof(std::int64_t),
      [](const TensorInfo& stored, std::int64_t begin, std::int64_t count, std::byte* packed) {
        const auto numbers = counting((stored.name == "a" ? 0 : 100) + begin, count);
        std::memcpy(packed, numbers.data(), count * sizeof(std::int64_t));
      });
  std::vector<std::int64_t> numbers(bytes.size() / sizeof(std::int64_t));
  std::memcpy(numbers.data(), bytes.data(), bytes.size());
  return numbers;
}

TEST(Conversions, ViewsAndJoinsNest) {
  EXPECT_THAT(
      converted_numbers(R"({"view": "a", "shape": [2, 2], "strides": [1, 3], "offset": 1})"),
      ElementsAre(1, 4, 2, 5));
  EXPECT_THAT(converted_numbers(R"({"view": {"join": ["a", "b"], "dim": 0},
                                    "shape": [3], "strides": [3], "offset": 2})"),
              ElementsAre(2, 5, 102));
  EXPECT_THAT(converted_numbers(R"({"join": ["b", "b"], "dim": 1})"),
              ElementsAre(100, 101, 102, 100, 101, 102));
}

struct ConvertedBox {
  ConvertedBox(const char* json, const Box& box) : numbers(box.volume(), -1) {
    const auto read = [&](const TensorInfo& stored, const View& to) {
      reads.emplace_back(stored.name, to.box);
      std::vector<std::int64_t> own = positions(stored.shape, to.box);
      for (std::int64_t& number : own) number += stored.name == "a" ? 0 : 100;
      copy_shared(view_of(own, to.box), to);
    };
    read_converted(conversion_from(json).value_or(Conversion()), view_of(numbers, box), read);
  }

  std::vector<std::int64_t> numbers;
  std::vector<std::pair<std::string, Box>> reads;
};

TEST(Conversions, ABoxOfAJoinReadsOnlyItsOwnElements) {
  const ConvertedBox box(R"({"join": ["b", "a", "b"], "dim": 0})", {{2, 1}, {2, 2}});
  EXPECT_THAT(box.numbers, ElementsAre(4, 5, 101, 102));
  EXPECT_THAT(box.reads, ElementsAre(testing::Pair("a", Box{{1, 1}, {1, 2}}),
                                     testing::Pair("b", Box{{0, 1}, {1, 2}})));
}

TEST(Conversions, ALargeViewIsReadAFewMiBAtATime) {
  const ConvertedBox box(
      R"({"view": "large", "shape": [1000, 1199], "strides": [1, 1000], "offset": 1000})",
      {{3, 2}, {601, 1197}});
  std::vector<std::int64_t> transposed;
  for (std::int64_t row = 3; row < 604; ++row) {
    for (std::int64_t column = 2; column < 1199; ++column) {
      transposed.push_back(100 + 1000 + row + 1000 * column);
    }
  }
  EXPECT_EQ(box.numbers, transposed);
  for (const auto& [name, read] : box.reads) {
    EXPECT_LE(read.volume() * sizeof(std::int64_t), 4 << 20);
  }
}

TEST(Conversions, OneOfAMissingTensorHasNoResult) {
  EXPECT_FALSE(conversion_from(R"({"join": ["a", "frozen"], "dim": 0})"));
}

TEST(Conversions, NoneReachesBeyondItsTensors) {
  for (const char* json : {
           R"({"view": "a", "shape": [3], "strides": [1], "offset": 4})",
           R"({"view": "a", "shape": [], "strides": [], "offset": 6})",
           R"({"view": "a", "shape": [3], "strides": [9223372036854775807], "offset": 0})",
           R"({"view": "a", "shape": [2], "strides": [-1], "offset": 0})",
           R"({"view": "a", "shape": [1000000000], "strides": [0], "offset": 0})",
           R"({"view": "a", "shape": [2, 2], "strides": [1], "offset": 0})",
           R"({"join": [], "dim": 0})",
           R"({"join": ["a", "b"], "dim": 1})",
           R"({"join": ["a", "b"], "dim": 2})",
           R"({"join": ["b", "c"], "dim": 0})",
       }) {
    EXPECT_THROW(conversion_from(json), Error) << json;
  }
}

}  // namespace
}  // namespace shardkeep
