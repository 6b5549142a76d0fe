#include "coordinator/coordinator.h"

#include <set>

#include "support/sending.h"
#include "support/support.h"

namespace shardkeep {
namespace {

using ::testing::SizeIs;

class Coordinating : public ::testing::Test {
 protected:
  static constexpr int kRanks = 3;
  static constexpr double kTimeout = 30;
  static constexpr double kCollectiveTimeout = 100;

  Coordinating() { pass(1); }

  // Lets time go by, with heartbeats from the ranks that are not `silent`.
  void pass(int seconds) {
    for (int second = 0; second < seconds; ++second) {
      for (int rank = 0; rank < kRanks; ++rank) {
        if (silent.contains(rank)) continue;
        heartbeats[rank].busy = busy.contains(rank);
        coordinator.receive(rank, {heartbeats[rank]});
      }
      coordinator.tick(1);
    }
  }

  void open(int rank, std::uint64_t seen) {
    coordinator.receive(rank, {OpenRequest{seen, {.step = 7}}});
  }
  void report(int rank, bool last = false) { coordinator.receive(rank, {RoundReport{last}, 1}); }
  void decide() { coordinator.receive(0, {RoundDecision(), 1}); }

  template <typename Kind>
  std::vector<Kind> sent(int rank) const {
    std::vector<Kind> contents;
    for (const auto& [to, message] : outbox) {
      if (to == rank && message.template is<Kind>())
        contents.push_back(message.template as<Kind>());
    }
    return contents;
  }
  Names warnings() const {
    Names texts;
    for (const JobWarning& warning : sent<JobWarning>(0)) texts.push_back(warning.text);
    return texts;
  }
  std::string failure() const {
    const std::vector<Failure> failures = sent<Failure>(1);
    return failures.empty() ? "" : failures[0].text;
  }

  std::vector<Heartbeat> heartbeats = std::vector<Heartbeat>(kRanks, {7, "busy"});
  std::set<int> silent;
  std::set<int> busy;
  std::vector<std::pair<int, Message>> outbox;
  Coordinator coordinator{std::vector<int>(kRanks),
                          {kTimeout, kCollectiveTimeout},
                          one_by_one(kRanks, [this](int rank, const Message& message) {
                            outbox.emplace_back(rank, message);
                            return true;
                          })};
};

TEST_F(Coordinating, RanksThatStepApartWaitForASecondAndTheLateOneHearsOfADifference) {
  const auto step = [&](int rank, std::uint64_t digest) {
    coordinator.receive(rank, Message{TrackedOptimizers{{"adam"}}});
    coordinator.receive(rank, Message{Replicas{"adam", 1, {{"head", digest}}}});
  };
  step(1, 7);
  step(0, 7);
  EXPECT_THAT(sent<ReplicaVerdict>(0), IsEmpty());
  pass(1);
  const ReplicaVerdict early = sent<ReplicaVerdict>(0).at(0);
  EXPECT_EQ(early.difference, "");
  EXPECT_THAT(early.lacking, ElementsAre(2));
  step(2, 8);
  const ReplicaVerdict late = sent<ReplicaVerdict>(2).at(0);
  EXPECT_EQ(late.difference, "rank 1 and rank 2 differ at head or just after it");
  EXPECT_EQ(sent<ReplicaVerdict>(0).size(), 1);
}

TEST_F(Coordinating, Rank0IsWelcomedOnlyOnceTheOthersHaveHeardTheirWelcome) {
  EXPECT_THAT(sent<Welcome>(1), SizeIs(1));
  coordinator.receive(2, {Welcome()});
  pass(20);
  EXPECT_THAT(sent<Welcome>(0), IsEmpty());
  coordinator.receive(1, {Welcome()});
  EXPECT_THAT(sent<Welcome>(0), SizeIs(1));
  coordinator.receive(0, {Welcome()});
  pass(1);
  EXPECT_THAT(sent<Welcome>(0), SizeIs(1));
}

TEST_F(Coordinating, Rank0IsWelcomedThoughARankDiesBeforeItAnswers) {
  coordinator.receive(2, {Welcome()});
  silent = {1};
  pass(static_cast<int>(kSilenceSeconds));
  EXPECT_THAT(sent<Welcome>(0), SizeIs(1));
}

TEST_F(Coordinating, RanksThatOpenAtOnceGetOneRequest) {
  for (int rank = 0; rank < kRanks; ++rank) open(rank, 0);
  EXPECT_EQ(sent<NewRequest>(2).size(), 1);
  open(2, 1);
  EXPECT_EQ(sent<NewRequest>(2).size(), 2);
}

TEST_F(Coordinating, ALateRankIsNamedAtTheTimeout) {
  open(0, 0);
  report(0);
  report(1);
  pass(30);
  EXPECT_EQ(failure(), "");
  EXPECT_EQ(sent<WaitNotice>(0).at(0).text, "has waited 10 s for rank 2 (at step 7, busy)");
  pass(1);
  EXPECT_THAT(failure(), HasSubstr("rank 2 (at step 7, busy) did not " + Spec{.step = 7}.goal() +
                                   " within 30 s"));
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
  EXPECT_LT(sent<WaitNotice>(0).size(), 15);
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
  coordinator.receive(2, {Failure{1, "too late"}, 1});
  coordinator.receive(2, {Farewell{"crash"}});
  pass(1);
  EXPECT_EQ(failure(), "");
}

TEST_F(Coordinating, RankZeroLeavesWithTheNameOfTheRankThatWasLost) {
  silent = {2};
  pass(8);
  coordinator.receive(0, {Closing()});
  coordinator.receive(0, {Farewell()});
  EXPECT_THAT(sent<Farewell>(1).at(0).failure, HasSubstr("rank 2 stopped answering"));
}

TEST_F(Coordinating, ClosingEndsWhenAllCloseAndNotBefore) {
  coordinator.receive(1, {Closing()});
  coordinator.receive(2, {Closing()});
  pass(3600);
  EXPECT_THAT(sent<Dismissal>(1), IsEmpty());
  coordinator.receive(0, {Closing()});
  for (int rank = 0; rank < kRanks; ++rank) EXPECT_EQ(sent<Dismissal>(rank).size(), 1);
}

TEST_F(Coordinating, AStallIsReportedOnceAndAgainOnlyAfterTheJobHasMoved) {
  for (const std::int64_t entered : {5, 9}) {
    for (Heartbeat& heartbeat : heartbeats) heartbeat.counts["0"] = entered;
    heartbeats[1].counts["0"] = entered - 1;
    heartbeats[1].place = "train.py:40";
    outbox.clear();
    pass(30);
    EXPECT_THAT(warnings(), IsEmpty());
    pass(40);
    EXPECT_THAT(warnings(),
                ElementsAre(fmt::format(
                    "training has not advanced for 30 s; rank 1 is the odd one: it has not entered "
                    "the collective that the others wait in\n"
                    "RANK  STEP  COLLECTIVES  PHASE  LINE\n"
                    "0,2   7     {}            busy   -\n"
                    "1     7     {}            busy   train.py:40",
                    entered, entered - 1)));
  }
}

TEST_F(Coordinating, RanksThatRunOnWithoutACollectiveAreNoStall) {
  for (int line = 0; line < 200; ++line) {
    heartbeats[0].place = fmt::format("evaluate.py:{}", line % 2);
    pass(1);
  }
  EXPECT_THAT(warnings(), IsEmpty());
  pass(31);
  EXPECT_THAT(warnings(), ElementsAre(HasSubstr("rank 0 is the odd one: it is not where")));
}

TEST_F(Coordinating, PeersThatWaitForAWriteAreWarnedOfBeforeTheirGroupGivesUp) {
  open(0, 0);
  for (int rank = 0; rank < kRanks; ++rank) report(rank);
  decide();
  heartbeats = {
      {7, "writing", true, {{"0", 1}}}, {7, "", false, {{"0", 2}}}, {7, "", false, {{"0", 2}}}};
  pass(75);
  EXPECT_THAT(warnings(), IsEmpty());
  pass(1000);
  EXPECT_THAT(warnings(), ElementsAre(HasSubstr(
                              "a collective on ranks 1, 2 has waited 75 s for rank 0 (at step 7, "
                              "writing), and the process group gives up after 100 s")));
  EXPECT_EQ(failure(), "");
}

TEST_F(Coordinating, ARankThatIsExpelledIsNamedAndHeardNoMore) {
  open(0, 0);
  coordinator.expel(2, "it sent a malformed message");
  EXPECT_EQ(failure(), "rank 2 left on an error (it sent a malformed message); see its log");
  open(2, 1);
  EXPECT_EQ(sent<NewRequest>(0).size(), 1);
}

TEST(Watchdog, WaitsForABlockedRankToBeKnownAsSuchHoweverShortTheTimeout) {
  Watchdog watchdog(2, {.timeout_seconds = 1});
  JobStatus status{{{}, {}}};
  status.ranks[0].heartbeat.counts["0"] = 0;
  status.ranks[1].heartbeat.counts["0"] = 1;
  EXPECT_THAT(watchdog.watch(status, 0, false), IsEmpty());
  EXPECT_THAT(watchdog.watch(status, kLookSeconds + kMuteSeconds + 1, false), IsEmpty());
  status.ranks[0].heartbeat.place = "a blocking call";
  EXPECT_THAT(watchdog.watch(status, 4, false), ElementsAre(HasSubstr("a blocking call")));
}

}  // namespace
}  // namespace shardkeep
