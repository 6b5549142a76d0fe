// Real keepers, with threads for ranks, on disks that some cannot see or that are slow.
#include <csignal>

#include "io/forwarding.h"
#include "reading/checkpoint.h"
#include "store/posix/posix_store.h"
#include "support/odd_disk.h"
#include "support/row_trainer.h"
#include "support/simulated_disk.h"
#include "support/support.h"

namespace shardkeep {
namespace {

class Cluster : public InDirectory {
 protected:
  // The ranks in `blind` cannot see the run's directory.
  void on_ranks(int ranks, const std::set<int>& blind,
                const std::function<void(RowTrainer&, int rank)>& script) {
    ThreadGroup::run(ranks, [&](ThreadGroup& group, int rank) {
      OddDisk disk;
      if (blind.contains(rank)) disk.hidden = config.checkpoint_dir;
      std::tie(disk.mount_point, disk.mounted) = std::pair(root, mounted);
      RowTrainer trainer(group, rank, std::make_shared<PosixStore>(disk), config, width);
      script(trainer, rank);
      trainer.keeper.close(std::nullopt);
    });
  }

  Config config{.checkpoint_dir = root / "run"};
  std::int64_t width = 4;
  FileSystem* mounted = nullptr;
};

TEST_F(Cluster, AFailureAfterTheCommitPointIsToldAsSuchOnAllRanksAndPrunesNothing) {
  struct Failing : ForwardingFiles {
    using ForwardingFiles::ForwardingFiles;
    void sync_directory(const Path& path) override {
      if (status(path / "checkpoint-2")) throw Error(SK_ERROR_IO, "injected");
    }
  } failing(files);
  mounted = &failing;
  config.retention.newest = 1;
  on_ranks(2, {}, [](RowTrainer& trainer, int) {
    trainer.step();
    trainer.keeper.save({}).wait();
    trainer.step();
    EXPECT_THAT(message_of([&] { trainer.keeper.save({}).wait(); }),
                AllOf(HasSubstr("checkpoint-2 was saved, but"),
                      HasSubstr("may not outlast a crash: injected")));
  });
  EXPECT_THAT(files.list(config.checkpoint_dir), ElementsAre("checkpoint-1", "checkpoint-2"));
}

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

// crash_test.cpp has every kind of commit, for one rank.
TEST_F(Cluster, AStreamedSaveIsWholeWhicheverOperationFailsAndWheneverPowerIsLost) {
  const Path target = config.checkpoint_dir / "unclaimed/latest";
  // Returns whether the save was reported as committed.
  const auto save_step = [&](SimulatedDisk& disk, int step) {
    bool is_committed = false;
    mounted = &disk;
    on_ranks(3, {1}, [&](RowTrainer& trainer, int rank) {
      while (trainer.keeper.step() < step) trainer.step();
      if (rank != 2) return;
      message_of([&] {
        trainer.keeper.save({.path = target}).wait();
        is_committed = true;
      });
    });
    return is_committed;
  };
  std::mt19937_64 random(1);
  const auto steps_after_power_loss = [&](const DiskImage& moment) {
    std::set<std::int64_t> steps;
    for (const DiskImage& image : moment.after_power_loss(1, random)) {
      SimulatedDisk disk(image);
      Checkpoint checkpoint(disk, target);
      EXPECT_THAT(checkpoint.verify(), IsEmpty());
      steps.insert(checkpoint.manifest().step);
    }
    return steps;
  };

  SimulatedDisk first;
  create_directories(first, root);
  ASSERT_TRUE(save_step(first, 1));
  SimulatedDisk second(first.image());
  std::vector<DiskImage> moments;
  second.on_change = [&](const DiskImage& image) { moments.push_back(image); };
  ASSERT_TRUE(save_step(second, 2));
  EXPECT_THAT(steps_after_power_loss(second.image()), ElementsAre(2));
  const int stride = kSanitizer.empty() || is_soak() ? 1 : 10;
  for (std::size_t at = 0; at < moments.size(); at += stride) steps_after_power_loss(moments[at]);
  for (int failing = 0; failing < std::ssize(second.operations()); failing += stride) {
    SimulatedDisk disk(first.image(), {.failing_operation = failing});
    const bool is_committed = save_step(disk, 2);
    EXPECT_GE(*steps_after_power_loss(disk.image()).begin(), is_committed ? 2 : 1) << failing;
  }
}

TEST_F(Cluster, ACommitThatHangsIsNotSilent) {
  config.timeout_seconds = 0.2;
  ThreadGroup::run(1, [&](ThreadGroup& group, int rank) {
    OddDisk disk;
    RowTrainer trainer(group, rank, std::make_shared<PosixStore>(disk), config, width);
    std::once_flag once;
    disk.before_rename = [&] {
      std::call_once(once, [&] {
        while (trainer.notices.try_acquire()) continue;
        trainer.notices.acquire();
      });
    };
    EXPECT_NO_THROW(trainer.keeper.save({}).wait());
    trainer.keeper.close(std::nullopt);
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
    return {pool,
            lay_out_shared({{info.name, info.dtype, view_of(numbers, Box::whole(shape))}}),
            {disk, 0, {root, std::string(kIdDigits, 'a')}},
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
    if (++checks % 3 != 0 || writer.written().percent() == 100) return;
    const int before = writer.written().percent();
    writes_allowed.release();
    while (writer.written().percent() == before) std::this_thread::yield();
  });
  EXPECT_GT(checks, 2 * 20 * kPatienceSeconds);
}

TEST_F(Writing, OneThatIsStuckFailsAndSaysHowFarItGot) {
  disk.before_write = [&] { writes_allowed.acquire(); };
  Writer writer = make_writer(4);
  writer.copy([] {});
  writes_allowed.release(2);
  const auto once_half_done = [&] {
    while (writer.written().percent() < 49) std::this_thread::yield();
  };
  EXPECT_THAT(message_of([&] { writer.finish(once_half_done); }),
              AllOf(HasSubstr("has made no progress for"), HasSubstr("with 49% done")));
  writes_allowed.release();
}

TEST_F(Writing, OneThatDrainsFilesHasTheSameDeadline) {
  const std::string content(20 * kBlockBytes, 'x');
  write_whole_file(posix_file_system(), root / "local", content);
  disk.before_write = [&] { writes_allowed.acquire(); };
  Writer writer(pool, {{.part = "data0", .bytes = content.size()}},
                {disk, 0, {root, std::string(kIdDigits, 'a')}}, kPatienceSeconds);
  EXPECT_THAT(message_of([&] { writer.copy_files(posix_file_system(), {root / "local"}, [] {}); }),
              HasSubstr("has made no progress for"));
  writes_allowed.release(20);
}

}  // namespace
}  // namespace shardkeep
