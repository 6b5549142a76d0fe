// Ranks, the coordinator and their messages in random orders, with no threads or sockets.
#include "readiness/schedule.h"

#include <deque>

#include "coordinator/coordinator.h"
#include "support/sending.h"
#include "support/support.h"

namespace shardkeep {
namespace {

class ScheduledJob {
 public:
  explicit ScheduledJob(int ranks)
      : ranks_(ranks),
        coordinator_(std::vector<int>(ranks), {30},
                     one_by_one(ranks, [this](int rank, const Message& message) {
                       ranks_[rank].inbox.push_back(message);
                       return true;
                     })) {}

  // Returns the steps that each rank saved before it stopped.
  std::vector<std::vector<std::int64_t>> run(Dice& dice) {
    const auto is_stopped = [](const Rank& rank) { return rank.is_stopped; };
    while (!std::all_of(ranks_.begin(), ranks_.end(), is_stopped)) {
      const auto number = static_cast<int>(dice.roll(0, std::ssize(ranks_) - 1));
      Rank& rank = ranks_[number];
      const std::int64_t event = dice.roll(0, 99);
      if (event < 3) {
        rank.outbox.push_back({SaveProposal{event == 0 ? "a signal" : ""}});
      } else if (event < 30) {
        train(rank);
      } else if (event < 65 && !rank.outbox.empty()) {
        coordinator_.receive(number, rank.outbox.front());
        rank.outbox.pop_front();
      } else if (event >= 65 && !rank.inbox.empty()) {
        hear(rank);
      }
    }
    std::vector<std::vector<std::int64_t>> saved;
    for (const Rank& rank : ranks_) saved.push_back(rank.saved);
    return saved;
  }

 private:
  struct Rank {
    Schedule schedule;
    std::deque<Message> inbox;
    std::deque<Message> outbox;
    std::int64_t step = 0;
    std::vector<std::int64_t> saved;
    bool is_stopped = false;
  };

  // As with gradients, no rank gets two steps ahead of another.
  void train(Rank& rank) {
    if (rank.is_stopped || rank.schedule.must_wait_for_turn()) return;
    if (const std::optional<Due> due = rank.schedule.take_turn()) {
      rank.saved.push_back(rank.step);
      rank.is_stopped = !due->stop.empty();
    } else if (std::all_of(ranks_.begin(), ranks_.end(),
                           [&](const Rank& other) { return other.step >= rank.step; })) {
      rank.schedule.note_step(++rank.step);
    }
  }

  static void hear(Rank& rank) {
    const Message message = rank.inbox.front();
    rank.inbox.pop_front();
    message.visit(
        [&](const TurnPoll& poll) { rank.outbox.push_back({rank.schedule.make_offer(poll)}); },
        [&](const AgreedTurn& agreed) { rank.schedule.agree(agreed); }, [](const auto&) {});
  }

  std::vector<Rank> ranks_;
  Coordinator coordinator_;
};

TEST(Schedule, InAnyOrderOfEventsAllRanksSaveAndStopAtTheSameSteps) {
  Dice dice;
  std::size_t most_saves = 0;
  for (int trial = 0; trial < 300; ++trial) {
    const auto saved = ScheduledJob(static_cast<int>(dice.roll(1, 5))).run(dice);
    for (const auto& of_rank : saved) ASSERT_EQ(of_rank, saved[0]) << "trial " << trial;
    most_saves = std::max(most_saves, saved[0].size());
  }
  EXPECT_GT(most_saves, 2);
}

}  // namespace
}  // namespace shardkeep
