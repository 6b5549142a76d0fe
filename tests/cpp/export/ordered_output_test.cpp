#include "export/ordered_output.h"

#include <random>

#include "support/support.h"

namespace shardkeep {
namespace {

struct AppendedText final : OutputFile {
  void write(std::uint64_t offset, const void* data, std::size_t bytes) override {
    EXPECT_EQ(offset, text.size());
    text.append(static_cast<const char*>(data), bytes);
  }
  void finish() override {}

  std::string text;
};

TEST(OrderedOutput, JoinsColumnsThatComeInAnyOrder) {
  std::mt19937 random(0);
  for (int trial = 0; trial < 300; ++trial) {
    std::string whole;
    std::vector<std::vector<std::pair<std::size_t, std::size_t>>> shards;
    for (int tensor = 0; tensor < 3; ++tensor) {
      const std::size_t rows = 1 + random() % 4;
      const std::size_t columns = 1 + random() % 6;
      for (std::size_t first = 0, width = 0; first < columns; first += width) {
        width = 1 + random() % (columns - first);
        auto& shard = shards.emplace_back();
        for (std::size_t row = 0; row < rows; ++row) {
          shard.emplace_back(whole.size() + row * columns + first, width);
        }
      }
      for (std::size_t i = 0; i < rows * columns; ++i) whole += static_cast<char>(random());
    }
    std::ranges::shuffle(shards, random);

    AppendedText file;
    OrderedOutput output(file);
    for (const auto& shard : shards) {
      for (const auto& [offset, bytes] : shard) output.write(offset, &whole[offset], bytes);
    }
    output.finish();
    ASSERT_EQ(file.text, whole) << "in trial " << trial;
  }
}

}  // namespace
}  // namespace shardkeep
