// The real relay, routes and coordinator with no sockets. Ranks 1 to 3 are on a second host.
#include <deque>
#include <set>

#include "coordinator/coordinator.h"
#include "coordinator/host_relay.h"
#include "support/support.h"

namespace shardkeep {
namespace {

class Relaying : public ::testing::Test {
 protected:
  Relaying() { pass(1); }

  void say(int rank, const Message& message) {
    rank == 0 ? coordinator.receive(0, message) : relay.receive_from_rank(rank, message);
    while (!downwards.empty()) {
      const Message next = downwards.front();
      downwards.pop_front();
      if (!silent.contains(1)) relay.receive_from_coordinator(next);
    }
  }

  // A relay is as silent as its rank.
  void pass(int seconds) {
    for (int second = 0; second < seconds; ++second) {
      for (const int rank : {1, 2, 3}) {
        if (!silent.contains(rank) && !silent.contains(1)) say(rank, {Heartbeat{7, "busy"}});
      }
      if (!silent.contains(1)) relay.tick(1);
      coordinator.tick(1);
      say(0, {Heartbeat{7, "busy"}});
    }
  }

  void open() {
    say(0, {OpenRequest()});
    packets.clear();
  }
  void report(int rank, const std::string& payload, std::optional<Counts> counts = std::nullopt) {
    say(rank, {RoundReport{false, std::move(counts)}, 1, make_payload(payload)});
  }

  template <typename Kind>
  std::vector<Kind> heard(int rank) {
    std::vector<Kind> contents;
    for (const Message& one : inboxes[rank]) {
      if (one.is<Kind>()) contents.push_back(one.as<Kind>());
    }
    return contents;
  }

  std::set<int> silent;
  std::set<int> closed;
  std::vector<std::vector<Message>> packets;
  std::deque<Message> downwards;
  std::map<int, std::vector<Message>> inboxes;
  const std::vector<int> relays{kNoRelay, 1, 1, 1};
  Routes routes{relays, [this](int connection, const Message& message) {
                  connection == 0 ? inboxes[0].push_back(message) : downwards.push_back(message);
                  return true;
                }};
  Coordinator coordinator{{0, 1, 1, 1}, {30}, std::bind_front(&Routes::send, &routes), relays};
  HostRelay relay{{1, 2, 3},
                  [this](std::span<const Message> packet) {
                    packets.emplace_back(packet.begin(), packet.end());
                    for (const Message& one : packet) {
                      for (const int rank : routes.find_senders(1, one))
                        coordinator.receive(rank, one);
                    }
                  },
                  [this](int rank, const Message& message) {
                    inboxes[rank].push_back(message);
                    return !closed.contains(rank);
                  }};
};

TEST_F(Relaying, ARoundTakesOnePacketInWhichEqualReportsAreOne) {
  open();
  report(3, "same");
  report(2, "other");
  EXPECT_THAT(packets, IsEmpty());
  report(1, "same");
  ASSERT_EQ(packets.size(), 1);
  EXPECT_THAT(packets[0].at(0).ranks.list(), ElementsAre(1, 3));
  report(0, "same");
  const AllReports all = heard<AllReports>(0).at(0);
  EXPECT_THAT(all.payloads, ElementsAre("same", "other"));
  EXPECT_THAT(all.payload_of_rank, ElementsAre(0, 0, 1, 0));
}

TEST_F(Relaying, AReportThatMayMakeAPeerReadyIsNotHeldBack) {
  open();
  report(2, "", Counts{{"0", 4}});
  EXPECT_EQ(heard<CollectiveFloor>(3).at(0).counts.at("0"), 4);
  report(3, "", Counts{{"0", 5}});
  EXPECT_EQ(packets.size(), 1);
}

TEST_F(Relaying, OnlyTheRankThatIsLateIsNamed) {
  open();
  for (const int rank : {0, 1, 3}) report(rank, "");
  pass(10);
  EXPECT_EQ(heard<WaitNotice>(1).at(0).text, "has waited 10 s for rank 2 (at step 7, busy)");
}

TEST_F(Relaying, AFailureDoesNotOvertakeItsRanksLastReport) {
  open();
  say(2, {RoundReport{true}, 1});
  say(2, {Failure{1, "too late"}, 1});
  EXPECT_EQ(packets.size(), 1);
  EXPECT_THAT(heard<Failure>(0), IsEmpty());
}

TEST_F(Relaying, RanksThatOpenAtOnceSendOneMessage) {
  packets.clear();
  for (const int rank : {1, 2, 3}) relay.receive_from_rank(rank, {OpenRequest()});
  EXPECT_EQ(packets.size(), 1);
  pass(1);
  EXPECT_EQ(heard<NewRequest>(3).size(), 1);
}

TEST_F(Relaying, ARankWithARelayIsWelcomedAfterItsHostsOthersAndBeforeRank0) {
  say(2, {Welcome()});
  EXPECT_THAT(heard<Welcome>(1), IsEmpty());
  say(3, {Welcome()});
  EXPECT_EQ(heard<Welcome>(1).size(), 1);
  EXPECT_THAT(heard<Welcome>(0), IsEmpty());
  say(1, {Welcome()});
  EXPECT_EQ(heard<Welcome>(0).size(), 1);
}

TEST_F(Relaying, ARankWhoseConnectionClosesIsNamedWithoutWaitingForItsSilence) {
  open();
  closed = silent = {3};
  pass(2);
  EXPECT_THAT(heard<Failure>(2).at(0).text, HasSubstr("rank 3 stopped answering 3 s ago"));
}

TEST_F(Relaying, ASilentHostIsTheFaultOfItsRelaysRank) {
  open();
  silent = {1};
  pass(8);
  EXPECT_THAT(heard<Failure>(0).at(0).text, HasSubstr("rank 1 stopped answering"));
  EXPECT_EQ(coordinator.status().ranks[3].lost, "rank 3 is out of reach without rank 1");
  silent.clear();
  pass(1);
  EXPECT_EQ(coordinator.status().ranks[3].lost, std::nullopt);
}

TEST_F(Relaying, WhenTheRelaysRankLeavesAllHearWhy) {
  open();
  say(1, {Farewell{"a crash"}});
  const std::string why = "rank 1 left on an error (a crash); see its log";
  EXPECT_EQ(heard<Failure>(0).at(0).text, why);
  EXPECT_EQ(heard<Farewell>(2).at(0).failure, why);
  EXPECT_TRUE(relay.is_over() && relay.has_last_words());
}

TEST_F(Relaying, ARelaySpeaksOnlyForItsOwnHost) {
  EXPECT_THROW(routes.find_senders(1, {.ranks = {0}}), Error);
}

}  // namespace
}  // namespace shardkeep
