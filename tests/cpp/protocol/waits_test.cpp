// Who waits for whom.
#include "protocol/waits.h"

#include "support/support.h"

namespace shardkeep {
namespace {

Counter counter_of(std::uint64_t group, std::int64_t count, const std::vector<int>& members) {
  return {group, count, Members::of(members), count};
}

TEST(Waits, ARankPassesOnlyWhenEachMissingOneWaitsForIt) {
  const Counter all = counter_of(1, 1, {0, 1, 2});
  std::map<int, RankCounters> ranks{
      {0, {0, false, {all}}}, {1, {1, false, {counter_of(2, 1, {0, 1})}}}, {2, {2}}};
  // Rank 2 may be saving.
  EXPECT_FALSE(Waits(ranks).may_pass(0, all));
  ranks[2].counters = {counter_of(3, 1, {1, 2})};
  EXPECT_TRUE(Waits(ranks).may_pass(0, all));
  ranks[2].counters[0].by_trainer = 0;
  EXPECT_FALSE(Waits(ranks).may_pass(0, all));
  ranks[2].is_away = true;
  EXPECT_TRUE(Waits(ranks).may_pass(0, all));
}

TEST(Waits, AnUnevenGroupHoldsForAMemberThatHasNotMadeItYet) {
  const Counter uneven = counter_of(1, 1, {0, 1, 3});
  std::map<int, RankCounters> ranks{{0, {0, false, {uneven}}}, {1, {1, false, {uneven}}}, {3, {3}}};
  EXPECT_FALSE(Waits(ranks).may_pass(0, uneven));
  ranks[3].counters = {uneven};
  EXPECT_TRUE(Waits(ranks).may_pass(0, uneven));
}

}  // namespace
}  // namespace shardkeep
