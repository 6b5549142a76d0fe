// The gate, from C++. These need at least two ranks.
#include <filesystem>
#include <fstream>
#include <thread>

#include "support.h"

namespace shardkeep {
namespace {

std::uint64_t queued_collectives(const World& world) {
  std::uint64_t total = 0;
  for (const auto& [group, count] : world.count_collectives()) total += count;
  return total;
}

void wait_for_file(const std::string& name) {
  while (!std::filesystem::exists(name)) std::this_thread::sleep_for(std::chrono::milliseconds(2));
}

c10::intrusive_ptr<c10d::Work> start_sum(const Group& group, const Tensor& number) {
  std::vector<Tensor> tensors{number};
  return group->allreduce(tensors);
}

TEST(Gate, APeerQueuesNothingBeforeTheRankThatSavesHasCome) {
  for (const std::string& strategy : kStrategies) {
    Job<Net> job(config_for(strategy));
    job.train_to(1);
    const std::uint64_t before = queued_collectives(job.keeper.world());
    // Without the mark, only its reaching a collective shows that a peer may be read.
    job.optimizer->zero_grad();
    loss_of(job.model, 1).backward();
    job.keeper.step(*job.optimizer);
    const std::uint64_t at_step = queued_collectives(job.keeper.world());
    ASSERT_GT(at_step, before);
    const std::string saved = "saved " + strategy;
    const std::string seen = c10::str("seen ", strategy, " ");
    std::jthread watcher;
    if (rank() == 0) {
      job.keeper.save().wait();
      std::ofstream(saved).close();
      for (int peer = 1; peer < ranks(); ++peer) wait_for_file(c10::str(seen, peer));
    } else {
      watcher = std::jthread([&] {
        wait_for_file(saved);
        EXPECT_EQ(queued_collectives(job.keeper.world()), at_step) << strategy;
        std::ofstream{c10::str(seen, rank())};
      });
    }
    job.train_to(3);
  }
}

TEST(Gate, CollectivesOnTwoGroupsMayStartInOppositeOrders) {
  const Keeper keeper(config_for("ddp"));
  std::array groups{keeper.world().split(ranks(), 1, "a"), keeper.world().split(ranks(), 1, "b")};
  if (is_last_rank()) std::swap(groups[0], groups[1]);
  // The gate never gives up on a barrier, so only seeing the cycle can let these through.
  const std::array works{groups[0]->barrier(), groups[1]->barrier()};
  for (const auto& work : works) EXPECT_TRUE(work->wait());
}

TEST(Gate, ACollectiveMayComeBeforeASendThatItsPartnerReceivesFirst) {
  const Keeper keeper(config_for("ddp"));
  const Group& group = keeper.world().group();
  std::vector<Tensor> letter{torch::full({1}, rank() + 7)};
  if (rank() == 1) group->recv(letter, 0, 0)->wait();
  const auto work = group->barrier();
  if (rank() == 0) group->send(letter, 1, 0)->wait();
  work->wait();
  EXPECT_EQ(letter[0].item<int>(), rank() == 1 ? 7 : rank() + 7);
}

TEST(Gate, AWaitEndsAtTheTimeoutAndNamesWhoIsMissing) {
  const Keeper keeper(config_for("ddp"));
  const Group group = keeper.world().split(ranks(), 1, "impatient");
  const Tensor number = torch::ones(1);
  if (rank() == 0) {
    group->setTimeout(std::chrono::milliseconds(300));
    expect_error(c10::str("allreduce on group 'impatient:0+", ranks(), "x1', which rank",
                          ranks() == 2 ? " 1 has" : "s 1, 2 have", " not reached"),
                 [&] { start_sum(group, number); });
    group->setTimeout(std::chrono::seconds(60));
    std::ofstream{"timed out"};
  }
  wait_for_file("timed out");
  start_sum(group, number)->wait();
  EXPECT_EQ(number.item<int>(), ranks());
}

}  // namespace
}  // namespace shardkeep
