#include "sharding/lender.h"
#include "../lender/suite.h"
#include "support.h"

namespace shardkeep {
namespace {

TEST(Training, TheLenderPassesTheSuite) {
  detail::Lender lender(World::from_environment());
  const sk_lender table = lender.table();
  std::array<char, 4096> failures{};
  const sk_error* error =
      run_lender_suite(&table, rank(), ranks(), nullptr, failures.data(), failures.size());
  ASSERT_EQ(error, nullptr) << sk_error_message(error);
  EXPECT_STREQ(failures.data(), "");
}

}  // namespace
}  // namespace shardkeep
