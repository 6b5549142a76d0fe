#include "control/coordinator.h"

#include <set>

#include "simulated_job.h"
#include "support.h"

namespace shardkeep {
namespace {

class Coordinating : public ::testing::Test {
 protected:
  static constexpr int kRanks = 3;
  static constexpr double kTimeout = 30;

  Coordinating() { pass(1); }

  // Lets time go by, with heartbeats from the ranks that are not `silent`.
  void pass(int seconds) {
    for (int second = 0; second < seconds; ++second) {
      for (int rank = 0; rank < kRanks; ++rank) {
        if (silent.contains(rank)) continue;
        const Json status = {{"step", 7}, {"activity", "busy"}, {"busy", busy.contains(rank)}};
        coordinator.receive(rank, {MessageType::kHeartbeat, 0, status});
      }
      coordinator.tick(1);
    }
  }

  void open(int rank, int seen) {
    coordinator.receive(rank,
                        {MessageType::kOpen, 0, {{"seen", seen}, {"goal", "come"}, {"spec", 0}}});
  }
  void report(int rank, bool last = false) {
    coordinator.receive(rank, {MessageType::kReport, 1, {{"last", last}}});
  }
  void decide() { coordinator.receive(0, {MessageType::kDecision, 1, {{"last", false}}}); }

  std::vector<Json> sent(int rank, MessageType type) const {
    std::vector<Json> fields;
    for (const auto& [to, message] : outbox) {
      if (to == rank && message.type == type) fields.push_back(message.fields);
    }
    return fields;
  }
  std::string failure() const {
    const std::vector<Json> failures = sent(1, MessageType::kFail);
    return failures.empty() ? "" : failures[0].at("message");
  }

  std::set<int> silent;
  std::set<int> busy;
  std::vector<std::pair<int, Message>> outbox;
  Coordinator coordinator{kRanks, kTimeout, [this](int rank, const Message& message) {
                            outbox.emplace_back(rank, message);
                            return true;
                          }};
};

TEST_F(Coordinating, RanksThatOpenAtOnceGetOneRequest) {
  for (int rank = 0; rank < kRanks; ++rank) open(rank, 0);
  EXPECT_EQ(sent(2, MessageType::kAnnounce).size(), 1);
  open(2, 1);
  EXPECT_EQ(sent(2, MessageType::kAnnounce).size(), 2);
}

TEST_F(Coordinating, ALateRankIsNamedAtTheTimeout) {
  open(0, 0);
  report(0);
  report(1);
  pass(30);
  EXPECT_EQ(failure(), "");
  EXPECT_EQ(sent(0, MessageType::kNotice).at(0).at("text"),
            "has waited 10 s for rank 2 (at step 7, busy)");
  pass(1);
  EXPECT_THAT(failure(), HasSubstr("rank 2 (at step 7, busy) did not come within 30 s"));
}

TEST_F(Coordinating, ARankInAnotherKeeperCallIsNotLate) {
  busy = {2};
  open(0, 0);
  report(0);
  report(1);
  pass(100);
  EXPECT_EQ(failure(), "");
}

TEST_F(Coordinating, WorkAfterTheArrivalHasNoDeadline) {
  open(0, 0);
  for (int rank = 0; rank < kRanks; ++rank) report(rank);
  decide();
  pass(3600);
  EXPECT_EQ(failure(), "");
  EXPECT_LT(sent(0, MessageType::kNotice).size(), 15);
}

TEST_F(Coordinating, ASilentRankFailsRequestsUntilItSpeaksAgain) {
  open(0, 0);
  silent = {2};
  pass(8);
  EXPECT_EQ(failure(), "rank 2 stopped answering 8 s ago (last seen at step 7, busy)");
  silent.clear();
  outbox.clear();
  pass(1);
  open(0, 1);
  EXPECT_EQ(failure(), "");
}

TEST_F(Coordinating, ARankThatLeavesAfterItsLastReportDoesNotFailTheCommit) {
  open(0, 0);
  report(2, true);
  coordinator.receive(2, {MessageType::kFail, 1, {{"code", 1}, {"message", "too late"}}});
  coordinator.receive(2, {MessageType::kLeave, 0, {{"failure", "crash"}}});
  pass(1);
  EXPECT_EQ(failure(), "");
}

TEST_F(Coordinating, RankZeroLeavesWithTheNameOfTheRankThatWasLost) {
  silent = {2};
  pass(8);
  coordinator.receive(0, {MessageType::kClosing, 0, {{"counts", Counts()}}});
  coordinator.receive(0, {MessageType::kLeave, 0, {{"failure", ""}}});
  EXPECT_THAT(sent(1, MessageType::kLeave).at(0).dump(), HasSubstr("rank 2 stopped answering"));
}

TEST_F(Coordinating, ClosingEndsWhenAllCloseAndNotBefore) {
  coordinator.receive(1, {MessageType::kClosing, 0, {{"counts", Counts()}}});
  coordinator.receive(2, {MessageType::kClosing, 0, {{"counts", Counts()}}});
  pass(3600);
  EXPECT_THAT(sent(1, MessageType::kFinish), IsEmpty());
  coordinator.receive(0, {MessageType::kClosing, 0, {{"counts", Counts()}}});
  for (int rank = 0; rank < kRanks; ++rank) EXPECT_EQ(sent(rank, MessageType::kFinish).size(), 1);
}

using AmongSimulatedRanks = InDirectory;

TEST_F(AmongSimulatedRanks, OnlyTheFirstSaveHasTrafficThatGrowsWithTheTensors) {
  const auto traffic = [&](const char* name, int tensors) {
    SimulatedJob job(root / name, 8, tensors);
    const std::uint64_t first = job.save(root / name / "first");
    return std::pair(first, job.save(root / name / "later"));
  };
  const auto [first_of_few, later_of_few] = traffic("some", 3);
  const auto [first_of_many, later_of_many] = traffic("many", 300);
  EXPECT_GT(first_of_many, 10 * first_of_few);
  EXPECT_NEAR(later_of_many, later_of_few, 64);
}

}  // namespace
}  // namespace shardkeep
