// Whose view of each object a checkpoint has.
#include "ops/plans/roles.h"

#include "support/support.h"

namespace shardkeep {
namespace {

std::vector<std::vector<Summary>> four_ranks_with(std::uint32_t kind) {
  return {4, {Summary{.info = {.name = "thing", .kind = kind}}}};
}

TEST(Roles, CallersThatAgreeShareTheWritingAndOneThatDiffersKeepsItsOwn) {
  auto summaries = four_ranks_with(SK_KIND_OTHER);
  summaries[0][0].replicated_digest = 7;  // it does not call, so this counts for nothing
  summaries[2][0].replicated_digest = 8;
  const Roles roles = assign_roles(summaries, {1, 2, 3});
  EXPECT_EQ(roles.objects.at(0).lead, 1);
  EXPECT_THAT(roles.objects.at(0).writers.list(), ElementsAre(1, 3));
  EXPECT_THAT(roles.objects.at(0).own_replicas.list(), ElementsAre(2));
  EXPECT_THAT(roles.warnings, IsEmpty());
}

TEST(Roles, AModelThatDiffersIsWarnedOfAndStoredOnce) {
  auto summaries = four_ranks_with(SK_KIND_MODEL);
  summaries[2][0].replicated_digest = 8;
  const Roles roles = assign_roles(summaries, {1, 2});
  EXPECT_THAT(roles.objects.at(0).own_replicas.list(), IsEmpty());
  EXPECT_THAT(roles.warnings, ElementsAre(HasSubstr("on rank 2 it differs")));
}

TEST(Roles, APeerFollowsBuffersThatHaveMovedOnlyIfItHadTheSameAtTheMark) {
  auto summaries = four_ranks_with(SK_KIND_MODEL);
  summaries[0][0].moved = true;
  summaries[0][0].local_digest = 5;
  EXPECT_THAT(assign_roles(summaries, {0}).warnings, IsEmpty());
  summaries[3][0].local_digest = 6;
  const Roles roles = assign_roles(summaries, {0});
  EXPECT_THAT(roles.objects.at(0).own_locals.list(), ElementsAre(3));
  EXPECT_THAT(roles.warnings, ElementsAre(HasSubstr("may not be exact")));
}

}  // namespace
}  // namespace shardkeep
