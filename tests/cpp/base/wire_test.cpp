#include "base/wire.h"

#include <set>

#include "base/rank_set.h"
#include "support/support.h"

namespace shardkeep {
namespace {

struct OfEveryKind {
  enum class Colour : std::uint8_t { kLast = 255 };

  std::vector<std::int64_t> numbers;
  std::uint64_t largest = 0;
  double fraction = 0;
  Colour colour{};
  Path path;
  std::optional<std::optional<bool>> maybe;
  std::variant<int, std::string> either;
  std::map<std::string, std::set<int>> table;
  std::vector<bool> flags;

  bool operator==(const OfEveryKind&) const = default;
  SHARDKEEP_FIELDS(numbers, largest, fraction, colour, path, maybe, either, table, flags)
};

OfEveryKind of_every_kind() {
  return {{INT64_MIN, -1, 0, 128, INT64_MAX},
          UINT64_MAX,
          -0.1,
          OfEveryKind::Colour::kLast,
          "/caf\xe9",
          std::make_optional(std::optional<bool>()),
          "text",
          {{"", {}}, {"a", {1, -2}}},
          {true, false}};
}

TEST(Wire, GivesBackWhatWasPutOnIt) {
  EXPECT_TRUE(from_wire<OfEveryKind>(to_wire(of_every_kind())) == of_every_kind());
  EXPECT_TRUE(from_wire<OfEveryKind>(to_wire(OfEveryKind())) == OfEveryKind());
}

TEST(Wire, RefusesBytesThatAreCutShortOrGoOn) {
  const std::string sound = to_wire(of_every_kind());
  for (std::size_t bytes = 0; bytes < sound.size(); ++bytes) {
    EXPECT_THROW(from_wire<OfEveryKind>(sound.substr(0, bytes)), Error) << bytes;
  }
  EXPECT_THROW(from_wire<OfEveryKind>(sound + '\0'), Error);
}

TEST(Wire, RefusesANumberThatItsTypeCannotHold) {
  EXPECT_THROW(from_wire<int>(to_wire(std::int64_t{INT32_MIN} - 1)), Error);
  EXPECT_THROW(from_wire<std::uint8_t>(to_wire(256U)), Error);
  EXPECT_THROW(from_wire<bool>(to_wire(2U)), Error);
  EXPECT_THROW(from_wire<std::uint64_t>(std::string(11, '\xff') + '\0'), Error);
  EXPECT_THROW((from_wire<std::variant<int, bool>>(to_wire(std::pair(2U, 0U)))), Error);
}

TEST(RankSet, IsTheSetOfWhatWasAddedInAnyOrder) {
  Dice dice;
  for (int trial = 0; trial < 100; ++trial) {
    RankSet ranks;
    std::set<int> plain;
    for (auto left = dice.roll(0, 30); left > 0; --left) {
      ranks.add(*plain.insert(static_cast<int>(dice.roll(0, 20))).first);
    }
    ranks = from_wire<RankSet>(to_wire(ranks));
    ASSERT_EQ(ranks.list(), std::vector(plain.begin(), plain.end()));
    for (int rank = 0; rank <= 21; ++rank) {
      ASSERT_EQ(ranks.contains(rank), plain.contains(rank));
      ASSERT_EQ(ranks.count_below(rank), std::distance(plain.begin(), plain.lower_bound(rank)));
    }
  }
}

TEST(RankSet, TakesAFewBytesForAllRanksAndRefusesRunsThatAreOutOfOrder) {
  EXPECT_LE(to_wire(RankSet::below(kMaxRanks)).size(), 6);
  using Runs = std::vector<std::pair<int, int>>;
  for (const Runs& runs :
       {Runs{{-1, 2}}, Runs{{2, 2}}, Runs{{0, 3}, {2, 4}}, Runs{{0, INT32_MAX}}}) {
    EXPECT_THROW(from_wire<RankSet>(to_wire(runs)), Error);
  }
}

}  // namespace
}  // namespace shardkeep
