// How large a pool gets.
#include "snapshot/pool.h"

#include <deque>
#include <fstream>

#include "ops/job/job.h"
#include "store/posix/posix_store.h"
#include "support/support.h"
#include "system/available_memory.h"

namespace shardkeep {
namespace {

constexpr std::uint64_t kMiB = 1 << 20;

class AvailableMemory : public InDirectory {
 protected:
  AvailableMemory() { put("proc/meminfo", "MemTotal: 900 kB\nMemAvailable:     800 kB\n"); }

  void put(const Path& name, const std::string& text) {
    std::filesystem::create_directories((root / name).parent_path());
    std::ofstream(root / name) << text;
  }
};

TEST_F(AvailableMemory, IsTheHostsWhereNoGroupHasALimit) {
  EXPECT_EQ(available_memory(root / "nowhere"), std::nullopt);
  put("proc/self/cgroup", "0::/job\n");
  put("sys/fs/cgroup/job/memory.max", "max\n");
  EXPECT_EQ(available_memory(root), 800 << 10);
}

TEST_F(AvailableMemory, IsWhatTheTightestGroupHasLeftBesideItsPageCache) {
  put("proc/self/cgroup", "0::/job/task\n");
  put("sys/fs/cgroup/job/task/memory.max", "9000\n");
  put("sys/fs/cgroup/job/task/memory.current", "1000\n");
  put("sys/fs/cgroup/job/memory.max", "10000\n");
  put("sys/fs/cgroup/job/memory.current", "7000\n");
  put("sys/fs/cgroup/job/memory.stat", "anon 6700\ninactive_file 100\nactive_file 200\n");
  EXPECT_EQ(available_memory(root), 3300);
  put("sys/fs/cgroup/job/memory.current", "20000\n");
  EXPECT_EQ(available_memory(root), 0);
}

TEST_F(AvailableMemory, IsFoundInAContainerWithVersion1) {
  put("proc/self/cgroup", "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n0::/\n");
  put("sys/fs/cgroup/memory/memory.limit_in_bytes", "10000\n");
  put("sys/fs/cgroup/memory/memory.usage_in_bytes", "7000\n");
  put("sys/fs/cgroup/memory/memory.stat", "inactive_file 1\ntotal_inactive_file 500\n");
  EXPECT_EQ(available_memory(root), 3500);
}

TEST(DefaultPool, HoldsARanksShareOfA7BModelOnAHostWith8Gpus) {
  constexpr std::uint64_t kState = std::uint64_t{12} * 7'000'000'000 / 8;
  EXPECT_GT(fair_pool_bytes(std::uint64_t{256} << 30, 8, 0), kState);
}

TEST(DefaultPool, RanksThatGrowTogetherShareHalfOfTheMemory) {
  constexpr int kRanks = 3;
  std::uint64_t available = 900 * kMiB;
  std::deque<Pool> pools;
  for (int rank = 0; rank < kRanks; ++rank) {
    pools.emplace_back([&](std::size_t held) { return fair_pool_bytes(available, kRanks, held); });
  }
  std::vector<Pool::Block> taken;
  for (int turn = 0; turn < 1000; ++turn) {
    if (Pool::Block block = pools[turn % kRanks].take({})) {
      taken.push_back(std::move(block));
      available -= kBlockBytes;
    }
  }
  EXPECT_GE(available, 450 * kMiB);
  EXPECT_LE(available, 450 * kMiB + kRanks * kBlockBytes);
}

TEST(DefaultPool, StopsGrowingWhenTrainingHasTakenTheMemory) {
  std::uint64_t available = 4096 * kMiB;
  Pool pool([&](std::size_t held) { return fair_pool_bytes(available, 1, held); });
  std::vector<Pool::Block> taken;
  while (Pool::Block block = pool.take({})) {
    taken.push_back(std::move(block));
    available = 0;
  }
  EXPECT_LE(taken.size() * kBlockBytes, 64 * kMiB);
}

TEST(DefaultPool, AJobsIsSharedWithTheRanksOnItsHostUnlessASizeIsSet) {
  const auto bytes_with = [](std::int64_t pool_mib, int ranks_on_host) {
    Config config;
    config.pool_mib = pool_mib;
    Job job(std::make_shared<PosixStore>(), config, 0, 1);
    job.ranks_on_host = ranks_on_host;
    std::vector<Pool::Block> taken;
    while (taken.size() < 20 && taken.emplace_back(job.pool.take({}))) continue;
    std::erase(taken, nullptr);
    return taken.size() * kBlockBytes;
  };
  EXPECT_EQ(bytes_with(0, 1), 40 * kMiB);
  EXPECT_EQ(bytes_with(0, 1'000'000), 16 * kMiB);
  EXPECT_EQ(bytes_with(30, 1'000'000), 30 * kMiB);
}

TEST(SizedPool, GivesUpWhatOthersHoldButNeverItsLastBlocks) {
  Pool pool(20 * kMiB);
  const auto room_beside = [&](std::size_t held) {
    pool.leave_room(held);
    std::vector<Pool::Block> taken;
    while (Pool::Block block = pool.take({})) taken.push_back(std::move(block));
    return taken.size() * kBlockBytes;
  };
  EXPECT_EQ(room_beside(0), 20 * kMiB);
  EXPECT_EQ(room_beside(12 * kMiB), 8 * kMiB);
  EXPECT_EQ(room_beside(100 * kMiB), 4 * kMiB);
  EXPECT_EQ(room_beside(0), 20 * kMiB);
}

}  // namespace
}  // namespace shardkeep
