// Real keepers, with threads for ranks, on disks that some cannot see or that are slow.
#include <csignal>
#include <semaphore>

#include "keeper/keeper.h"
#include "odd_disk.h"
#include "shardkeep/abi.hpp"
#include "state/abi_state.h"
#include "support.h"

namespace shardkeep {
namespace {

// Holds one row of a tensor, in which step k leaves k plus the position.
class RowTrainer {
 public:
  RowTrainer(ThreadGroup& group, int rank, FileSystem& files, const Config& config,
             std::int64_t width)
      : group_(group),
        rank_(rank),
        row(width),
        keeper(
            files, [&] { return config; }, table()) {
    keeper.track({"model", "optimizer"});
  }

  void step() {
    group_.barrier();
    keeper.fence("optimizer");
    row = expected(keeper.step() + 1);
    keeper.end_step("optimizer");
    keeper.mark();
  }

  void load() { keeper.load(std::nullopt, std::nullopt, {sizeof(sk_receiver), 0, this, prepare}); }

  std::vector<std::int64_t> expected(std::int64_t step) const {
    return counting(step + rank_ * std::ssize(row), std::ssize(row));
  }

 private:
  static sk_error* prepare(void* self, const sk_contents* contents, sk_state* state) {
    for (const sk_object& offered : read_sized_array(contents->objects, contents->object_count)) {
      state->objects.push_back(static_cast<RowTrainer*>(self)->object(offered.name, true));
    }
    return nullptr;
  }

  Object object(const std::string& name, bool with_tensor) {
    if (name != "model") return {name, SK_KIND_OPTIMIZER, 0, "dtensor"};
    Object model{name, SK_KIND_MODEL, SK_OBJECT_SHARDED, "dtensor"};
    const std::int64_t width = std::ssize(row);
    if (!with_tensor) return model;
    model.tensors.push_back(
        {.info = make_tensor_info("model/w", "I64", {group_.ranks(), width}, SK_ERROR_CALL),
         .spread = SK_SPREAD_SHARDED,
         .views = {view_of(row, {{rank_, 0}, {1, width}})}});
    return model;
  }

  Trainer table() {
    auto table = make_sized<sk_trainer>();
    table.rank = rank_;
    table.ranks = group_.ranks();
    table.context = this;
    table.all_gather = [](void* context, const void* mine, std::uint64_t bytes, void* all) {
      auto& self = *static_cast<RowTrainer*>(context);
      self.group_.all_gather(self.rank_, mine, bytes, all);
      return static_cast<sk_error*>(nullptr);
    };
    table.describe = [](void* self, const sk_query* query, sk_state* state, std::uint64_t*) {
      for (const char* name : std::span(query->objects, query->object_count)) {
        const bool is_steady = (query->parts & SK_PART_STEADY) != 0;
        state->objects.push_back(static_cast<RowTrainer*>(self)->object(name, is_steady));
      }
      return static_cast<sk_error*>(nullptr);
    };
    table.log = [](void*, std::uint32_t, const char*) {};
    return Trainer(&table);
  }

  ThreadGroup& group_;
  const int rank_;

 public:
  std::vector<std::int64_t> row;
  Keeper keeper;
};

class Cluster : public InDirectory {
 protected:
  // The ranks in `blind` cannot see the run's directory.
  void on_ranks(int ranks, const std::set<int>& blind,
                const std::function<void(RowTrainer&, int rank)>& script) {
    ThreadGroup::run(ranks, [&](ThreadGroup& group, int rank) {
      OddDisk disk;
      if (blind.contains(rank)) disk.hidden = config.checkpoint_dir;
      RowTrainer trainer(group, rank, disk, config, width);
      script(trainer, rank);
      trainer.keeper.close(std::nullopt);
    });
  }

  Config config{.checkpoint_dir = root / "run"};
  std::int64_t width = 4;
};

TEST_F(Cluster, RanksThatCannotSeeTheDirectorySaveAndLoadThroughOneThatCan) {
  width = 300'000;  // more than a block
  config.automatic.every_steps = 2;
  on_ranks(3, {1, 2}, [](RowTrainer& trainer, int) {
    for (int step = 0; step < 3; ++step) trainer.step();
  });
  on_ranks(3, {0, 1}, [](RowTrainer& trainer, int) {
    trainer.load();
    EXPECT_TRUE(trainer.row == trainer.expected(2));
  });
}

TEST_F(Cluster, ASignalStopsAllRanksAtOneStep) {
  config.automatic.signals = {SIGUSR2};
  std::array<std::int64_t, 3> stopped_after{};
  on_ranks(3, {2}, [&](RowTrainer& trainer, int rank) {
    trainer.step();
    if (rank == 1) std::raise(SIGUSR2);
    const std::string reason = message_of([&] {
      while (true) trainer.step();
    });
    EXPECT_THAT(reason, HasSubstr("got SIGUSR2, so the job stops after step"));
    stopped_after[rank] = trainer.keeper.step();
  });
  EXPECT_THAT(stopped_after, ::testing::Each(stopped_after[0]));
  EXPECT_THAT(files.list(root / "run"),
              ElementsAre(fmt::format("checkpoint-{}", stopped_after[0])));
}

TEST_F(Cluster, ManySavesLeaveNoDescriptorOrThreadOpen) {
  const auto in_use = [&] {
    return std::pair(files.list("/proc/self/fd").size(), files.list("/proc/self/task").size());
  };
  config.retention.newest = 1;
  config.automatic.every_steps = 1;
  const auto train = [&](int steps) {
    on_ranks(2, {1}, [&](RowTrainer& trainer, int) {
      for (int step = 0; step < steps; ++step) trainer.step();
    });
  };
  train(1);
  const auto before = in_use();
  train(is_soak() ? 10'000 : 20);
  // The kernel lists a thread for a moment after it has been joined.
  while (in_use().second > before.second) std::this_thread::yield();
  EXPECT_EQ(in_use().first, before.first);
}

class Writing : public InDirectory {
 protected:
  static constexpr double kPatienceSeconds = 0.5;

  Writer make_writer(std::int64_t blocks) {
    numbers.resize(blocks * kBlockBytes / sizeof numbers[0]);
    const Shape shape{std::ssize(numbers)};
    const TensorInfo info = make_tensor_info("model/w", "I64", shape, SK_ERROR_CALL);
    return {disk,
            pool,
            lay_out_shared({{info.name, info.dtype, view_of(numbers, Box::whole(shape))}}),
            0,
            {root, std::string(kIdDigits, 'a')},
            std::nullopt,
            kPatienceSeconds};
  }

  std::vector<std::int64_t> numbers;
  std::counting_semaphore<> writes_allowed{0};
  OddDisk disk;
  Pool pool{16 * kBlockBytes};
};

// The writer's time passes in its checks, 20 a second, so the disk goes by those and not by a
// clock.
TEST_F(Writing, OneThatMakesProgressIsWaitedForHoweverLongItTakes) {
  disk.before_write = [&] { writes_allowed.acquire(); };
  Writer writer = make_writer(8);
  writer.copy([] {});
  int checks = 0;
  writer.finish([&] {
    if (++checks % 3 != 0 || writer.written_percent() == 100) return;
    const int before = writer.written_percent();
    writes_allowed.release();
    while (writer.written_percent() == before) std::this_thread::yield();
  });
  EXPECT_GT(checks, 2 * 20 * kPatienceSeconds);
}

TEST_F(Writing, OneThatIsStuckFailsAndSaysHowFarItGot) {
  disk.before_write = [&] { writes_allowed.acquire(); };
  Writer writer = make_writer(4);
  writer.copy([] {});
  writes_allowed.release(2);
  const auto once_half_done = [&] {
    while (writer.written_percent() < 49) std::this_thread::yield();
  };
  EXPECT_THAT(message_of([&] { writer.finish(once_half_done); }),
              AllOf(HasSubstr("has made no progress for"), HasSubstr("with 49% done")));
  writes_allowed.release();
}

}  // namespace
}  // namespace shardkeep
