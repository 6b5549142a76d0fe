// Whatever a rank has guessed from its last save, its files have the bytes of this one.
#include "snapshot/early_copy.h"

#include "snapshot/writer.h"
#include "state/digest.h"
#include "support/support.h"

namespace shardkeep {
namespace {

class CopyingEarly : public InDirectory {
 protected:
  static constexpr std::int64_t kCount = 400'000;

  // The share is `count` elements of each tensor, from `first` on.
  std::vector<DataFile> share(std::int64_t first, std::int64_t count) {
    std::vector<OutgoingPiece> pieces;
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      pieces.push_back({fmt::format("model/{}", i), *find_dtype("I64"),
                        view_of(tensors[i], Box::whole({kCount})).part({{first}, {count}})});
    }
    return lay_out_shared(pieces);
  }

  // Returns the file, and the bytes that the tensors had.
  std::pair<std::string, std::string> save(
      std::vector<DataFile> data, const std::function<void()>& after_hash = [] {}) {
    std::string expected = data.at(0).header;
    for (const View& view : data[0].views)
      expected.append(reinterpret_cast<const char*>(view.data), view.bytes());
    Object model;
    for (auto& one : tensors)
      model.tensors.push_back({.views = {view_of(one, Box::whole({kCount}))}});
    EarlyCopy early(std::exchange(pattern, CopyPattern(data)), *pool);
    EXPECT_EQ(digest(model, std::nullopt, [&](auto run) { early.offer(run); }), digest(model));
    after_hash();
    Writer writer(*pool, std::move(data), {files, 0, {root, random_token(kIdDigits)}});
    writer.copy([] {}, std::move(early));
    return {read_whole_file(files, root / writer.finish([] {}).at(0).name, UINT32_MAX), expected};
  }

  std::vector<std::vector<std::int64_t>> tensors{counting(0, kCount), counting(7, kCount)};
  std::optional<Pool> pool{std::in_place, 8 * kBlockBytes};
  CopyPattern pattern;
};

TEST_F(CopyingEarly, TakesTheSameShareAgainWhileItIsHashed) {
  save(share(1000, kCount - 1000));
  tensors[1][5000] = -1;
  const auto [written, expected] = save(share(1000, kCount - 1000), [&] {
    for (auto& one : tensors) std::ranges::fill(one, 0);
  });
  EXPECT_TRUE(written == expected);
}

TEST_F(CopyingEarly, IsMendedWhereTheShareOrTheMemoryIsAnother) {
  Dice dice;
  for (int trial = 0; trial < trials(20); ++trial) {
    if (dice.one_in(4)) pool.emplace(dice.roll(2, 8) * kBlockBytes);
    if (dice.one_in(3)) std::swap(tensors[0], tensors[1]);
    for (auto& one : tensors) std::iota(one.begin(), one.end(), dice.roll(0, 1 << 30));
    const auto [written, expected] = save(share(1000 * dice.roll(1, 2), kCount / dice.roll(2, 3)));
    ASSERT_TRUE(written == expected) << "trial " << trial;
  }
}

}  // namespace
}  // namespace shardkeep
