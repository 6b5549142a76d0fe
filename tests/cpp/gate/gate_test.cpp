// The gate among threads: whom it holds, whom it must not, and what that costs between hosts.
#include "gate/timeline.h"
#include "support/simulated_hosts.h"
#include "support/support.h"

namespace shardkeep {
namespace {

TEST(Gates, MessagesGrowWithTheHostsAndNotWithTheRanks) {
  for (const auto& [count, ranks_on_each] : {std::pair(1, 8), {4, 1}, {4, 8}, {16, 8}}) {
    SimulatedHosts hosts(SimulatedHosts::evenly(count, ranks_on_each));
    const std::vector<Gate::Group*> groups = group_of_all(hosts, count * ranks_on_each);
    for (int round = 0; round < 3; ++round) {
      pass_one_gate(hosts, groups);
      EXPECT_EQ(hosts.take_traffic().messages, count == 1 ? 0 : 2 * count);
    }
    hosts.post(0, Message{CountersQuery()});
    EXPECT_EQ(hosts.take_traffic().messages, 1 + 2 * count);
  }
}

TEST(Gates, AMemberThatDoesNotStopStillOpensTheGateOnAnotherHost) {
  SimulatedHosts hosts({0, 1});
  const std::vector<Gate::Group*> groups = group_of_all(hosts, 2);
  EXPECT_FALSE(hosts.gate(0).reach(*groups[0], "barrier"));
  EXPECT_FALSE(hosts.gate(0).wait(*groups[0], 0.03, [] {}));
  EXPECT_EQ(hosts.gate(0).explain_wait(*groups[0]),
            "barrier on group 'all', which rank 1 has not reached");
  Gate::bypass(*groups[1], false);
  EXPECT_TRUE(hosts.gate(0).wait(*groups[0], 60, [] {}));
}

TEST(Gates, AGroupThatLacksItsRankOrHasOneTwiceIsRefused) {
  SimulatedHosts hosts({0, 0, 0});
  for (const std::vector<int>& members : {std::vector<int>{}, {1, 2}, {0, 0}, {0, 3}, {-1, 0}}) {
    EXPECT_THAT(message_of([&] { hosts.gate(0).group("g", members); }), HasSubstr("as members"));
  }
  EXPECT_EQ(message_of([&] { hosts.gate(0).note_transfer(0, 3, false); }), "there is no rank 3");
}

TEST(Gates, AReceiveFromAnySourceIsAWaitOnlyUntilSomeRankHasSent) {
  SimulatedHosts hosts({0, 0});
  const std::vector<Gate::Group*> groups = group_of_all(hosts, 2);
  const auto passes = [&](int rank) {
    Gate& gate = hosts.gate(rank);
    const bool is_open = gate.reach(*groups[rank], "sum") || gate.wait(*groups[rank], 0.02, [] {});
    gate.withdraw(*groups[rank]);
    return is_open;
  };
  hosts.gate(0).note_transfer(-1, 0, false);
  EXPECT_TRUE(passes(1));
  hosts.gate(1).note_transfer(1, 0, false);
  EXPECT_FALSE(passes(1));
  EXPECT_FALSE(passes(0));
  hosts.gate(1).note_transfer(1, 0, false);
  EXPECT_TRUE(passes(0));
  hosts.gate(0).note_transfer(1, 0, false);
  EXPECT_FALSE(passes(1));
  // Either receive may be the one that is still open.
  hosts.gate(0).note_transfer(1, 0, true);
  EXPECT_TRUE(passes(1));
}

// A job that works with no gate: ranks make their parts of one series of collectives and transfers,
// and with `hurries` start some early, without waiting for them.
class RandomJob {
 public:
  RandomJob(Dice& dice, bool hurries) : ranks_(static_cast<int>(dice.roll(2, 5))) {
    for (int rank = 0; rank < ranks_; ++rank) {
      hosts_.push_back(rank == 0 || dice.one_in(3) ? rank : hosts_[dice.roll(0, rank - 1)]);
    }
    while (lines_.size() < 4) {
      Line line{.is_transfer = dice.one_in(3)};
      for (int rank = 0; rank < ranks_; ++rank) {
        if (!dice.one_in(3)) line.members.push_back(rank);
      }
      if (line.members.size() < 2) continue;
      if (line.is_transfer) line.members.resize(2);
      const auto is_same = [&](const Line& other) { return other.members == line.members; };
      line.is_transfer = line.is_transfer && std::none_of(lines_.begin(), lines_.end(), is_same);
      lines_.push_back(line);
    }
    programs_.resize(ranks_);
    for (Operation& operation : operations_) {
      operation.line = dice.roll(0, std::ssize(lines_) - 1);
      for (const int rank : lines_[operation.line].members) {
        add(programs_[rank], operation, hurries && dice.one_in(2) ? dice.roll(1, 4) : 0);
      }
    }
  }

  // Returns how often a rank queued a collective that a member had not reached.
  int run() {
    SimulatedHosts hosts(hosts_);
    ThreadGroup::run(ranks_, [&](ThreadGroup& group, int rank) {
      Gate& gate = hosts.gate(rank);
      for (std::size_t line = 0; line < lines_.size(); ++line) {
        if (std::ranges::count(lines_[line].members, rank) > 0) group_of(gate, line);
      }
      for (const auto& [operation, waits] : programs_[rank]) play(gate, *operation, waits);
      group.barrier();
    });
    return early_;
  }

 private:
  struct Line {
    std::vector<int> members;
    bool is_transfer = false;
  };
  struct Operation {
    std::size_t line = 0;
    std::atomic<std::size_t> reached = 0;
    std::atomic<std::size_t> queued = 0;
  };
  using Program = std::vector<std::pair<Operation*, bool>>;

  static void add(Program& program, Operation& operation, std::int64_t earlier) {
    auto place = program.end();
    for (std::int64_t left = earlier; left > 0 && place != program.begin(); --left) {
      if (std::prev(place)->first->line != operation.line) --place;
    }
    program.insert(place, {&operation, earlier == 0});
  }

  Gate::Group& group_of(Gate& gate, std::size_t line) const {
    return gate.group(std::to_string(line), lines_[line].members);
  }

  void play(Gate& gate, Operation& operation, bool waits) {
    const Line& line = lines_[operation.line];
    ++operation.reached;
    if (line.is_transfer) {
      gate.note_transfer(line.members[0], line.members[1], false);
    } else {
      Gate::Group& group = group_of(gate, operation.line);
      EXPECT_TRUE(gate.reach(group, "sum") || gate.wait(group, 30, [] {})) << "a deadlock";
      early_ += operation.reached < line.members.size() ? 1 : 0;
    }
    ++operation.queued;
    while (waits && operation.queued < line.members.size()) {
      std::this_thread::sleep_for(std::chrono::microseconds(100));
    }
  }

  const int ranks_;
  std::vector<int> hosts_;
  std::vector<Line> lines_;
  std::array<Operation, 12> operations_;
  std::vector<Program> programs_;
  std::atomic<int> early_ = 0;
};

TEST(Gates, RanksThatKeepOneOrderNeverQueueWhatAMemberHasNotReached) {
  Dice dice;
  for (int job = 0; job < (is_soak() ? 5000 : 100); ++job) {
    ASSERT_EQ(RandomJob(dice, false).run(), 0) << job;
  }
}

TEST(Gates, RanksThatStartOperationsInOtherOrdersNeverDeadlock) {
  Dice dice;
  int early = 0;
  for (int job = 0; job < (is_soak() ? 2000 : 60) && !HasFailure(); ++job) {
    early += RandomJob(dice, true).run();
  }
  EXPECT_GT(early, 0);
}

// Rank 0 calls. Rank 1 has queued a collective with it, and behind that one with rank 3.
TEST(Timelines, WithNoGateWhatIsQueuedBehindAStuckCollectiveIsStuckOnEveryRank) {
  const Counts floor = find_common_floor({
      {{{"01", 0}, {"02", 0}}},
      {{{"01", 0}, {"13", 0}}, {{"01", 1}, {"13", 0}}, {{"01", 1}, {"13", 1}}},
      {{{"23", 0}, {"02", 0}}, {{"23", 1}, {"02", 0}}, {{"23", 1}, {"02", 1}}},
      {{{"23", 0}, {"13", 0}}, {{"23", 1}, {"13", 0}}, {{"23", 1}, {"13", 1}}},
  });
  EXPECT_EQ(floor, (Counts{{"01", 0}, {"02", 0}, {"13", 0}, {"23", 1}}));
}

}  // namespace
}  // namespace shardkeep
