#include "readiness/simulation.h"

namespace shardkeep {
namespace {

TEST(Simulation, EveryCallReturnsWithTheSameOutcomeAndOneStep) {
  const int schedules = trials(is_soak() ? 2'000 : 10'000);  // 100,000 in the soak
  std::size_t commits = 0;
  for (int seed = 0; seed < schedules; ++seed) {
    Simulation simulation(seed, PlantedFault::kNone);
    ASSERT_EQ(simulation.run(), "") << "with the seed " << seed;
    commits += simulation.commits();
  }
  EXPECT_GT(commits, schedules);
}

std::string first_finding(PlantedFault fault) {
  std::string found;
  for (int seed = 0; seed < 10'000 && found.empty(); ++seed) found = Simulation(seed, fault).run();
  return found;
}

TEST(Simulation, CatchesAStepThatDoesNotWait) {
  EXPECT_EQ(first_finding(PlantedFault::kStepDoesNotWait), "a save mixes steps");
}

TEST(Simulation, CatchesAFloorThatIsLost) {
  EXPECT_THAT(first_finding(PlantedFault::kFloorIsLost), HasSubstr("a call never returned"));
}

TEST(Simulation, CatchesAFailureThatCountsAfterTheLastReport) {
  EXPECT_EQ(first_finding(PlantedFault::kLastReportIsNotLast), "ranks got different outcomes");
}

TEST(Simulation, CatchesAnInterruptThatStopsACommit) {
  EXPECT_EQ(first_finding(PlantedFault::kInterruptStopsACommit), "ranks got different outcomes");
}

}  // namespace
}  // namespace shardkeep
