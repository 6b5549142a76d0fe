// Real keepers and relays among simulated hosts. The benchmark has the same with thousands.
#include <set>

#include "io/forwarding.h"
#include "support/simulated_job.h"
#include "support/support.h"

namespace shardkeep {
namespace {

class LargeJob : public InDirectory {
 protected:
  // Notes whose data files a rank opens, and may act before it opens one.
  struct WatchedDisk final : ForwardingFiles {
    WatchedDisk() : ForwardingFiles(posix_file_system()) {}
    std::unique_ptr<InputFile> open(const Path& path) override {
      const std::string name = path.filename();
      if (const auto writer = split_data_file_name(name)) {
        before_open(path);
        opened.insert(writer->first);
      }
      return inner().open(path);
    }

    std::function<void(const Path&)> before_open = [](const Path&) {};
    std::set<int> opened;
  };

  static LargeModel real_model(int ranks) {
    return {.tensors = 18, .ranks = ranks, .small_ranks = ranks};
  }

  // Each rank's elements are its number.
  void save_on(int hosts, int ranks_on_each) {
    SimulatedJob(root, {hosts, ranks_on_each, hosts}, real_model(hosts * ranks_on_each))
        .run([&](auto& rank) {
          std::ranges::fill(rank.memory(), rank.number);
          rank.save(saved);
        });
  }

  void load_on(int ranks, int saved_by, const SimulatedJob::Script& script) {
    SimulatedJob job(root, {1, ranks, 1}, real_model(saved_by));
    job.rows_of_real_ranks = saved_by / ranks;
    job.make_store = [&](int rank) { return std::make_shared<PosixStore>(disks.at(rank)); };
    job.run(script);
  }

  const Path saved = root / "saved";
  std::array<WatchedDisk, 3> disks;
};

TEST_F(LargeJob, NoSaveHasTrafficThatGrowsWithTheTensors) {
  const auto traffic = [&](const char* name, int tensors) {
    SimulatedJob job(root, {4, 3, 2},
                     {.tensors = tensors, .ranks = 12, .small_ranks = 6, .rows = 1});
    std::vector<std::uint64_t> bytes;
    job.run([&](SimulatedJob::Rank& rank) {
      for (const char* which : {"first", "later"}) {
        rank.barrier();
        rank.save(root / name / which);
        if (rank.number == 0) bytes.push_back(job.take_traffic());
      }
    });
    return bytes;
  };
  const std::vector<std::uint64_t> few = traffic("some", 9);
  const std::vector<std::uint64_t> many = traffic("many", 270);
  EXPECT_GT(few.at(0), few.at(1));
  EXPECT_NEAR(many.at(0), few.at(0), few.at(0) * 0.1);
  EXPECT_NEAR(many.at(1), few.at(1), few.at(1) * 0.1);
  const Manifest manifest = read_manifest(files, root / "many/later");
  EXPECT_EQ(manifest.files.size(), 12);
  EXPECT_EQ(manifest.tilings.size(), 5);  // as many as there are shapes
  for (const Tiling& tiling : manifest.tilings) EXPECT_EQ(tiling.runs.size(), 1);
}

TEST_F(LargeJob, ARankOpensOnlyTheFilesWithItsPieces) {
  save_on(2, 3);
  load_on(3, 6, [&](SimulatedJob::Rank& rank) {
    rank.load(saved);
    EXPECT_THAT(disks[rank.number].opened, ElementsAre(2 * rank.number, 2 * rank.number + 1));
    EXPECT_THAT(std::set(rank.memory().begin(), rank.memory().end()),
                ElementsAre(2 * rank.number, 2 * rank.number + 1));
  });
}

TEST_F(LargeJob, DamageInOneRanksFileChangesNothingOnAny) {
  save_on(1, 6);
  const Manifest manifest = read_manifest(files, saved);
  std::filesystem::resize_file(saved / manifest.files[5].name, manifest.files[5].bytes - 4);
  std::filesystem::resize_file(saved / manifest.files[5].name, manifest.files[5].bytes);
  load_on(3, 6, [&](SimulatedJob::Rank& rank) {
    std::ranges::fill(rank.memory(), -1);
    EXPECT_THAT(message_of([&] { rank.load(saved); }),
                HasSubstr("00005-data0.safetensors was altered"));
    EXPECT_THAT(rank.memory(), ::testing::Each(-1));
  });
}

// With the files' names in reverse, rank 0 reads what rank 1 has verified.
TEST_F(LargeJob, AFileThatIsSwappedAfterAnotherRankHasVerifiedItIsNotRead) {
  save_on(1, 2);
  Manifest manifest = read_manifest(files, saved);
  const Path first = saved / manifest.files[0].name;
  const Path second = saved / manifest.files[1].name;
  files.rename(first, root / "aside");
  files.rename(second, first);
  files.rename(root / "aside", second);
  std::swap(manifest.files[0].name, manifest.files[1].name);
  for (Tiling& tiling : manifest.tilings) {
    tiling.runs.at(0).rank = 1;
    tiling.runs.at(0).rank_step = -1;
  }
  files.remove(saved / kManifestName);
  write_whole_file(files, saved / kManifestName, encode_manifest(manifest));

  std::string altered = read_whole_file(files, second, UINT32_MAX);
  altered.back() ^= 1;
  write_whole_file(files, root / "altered", altered);
  disks[0].before_open = [&](const Path& path) {
    if (path == second && files.status(root / "altered")) files.rename(root / "altered", second);
  };
  load_on(2, 2, [&](SimulatedJob::Rank& rank) {
    std::ranges::fill(rank.memory(), -1);
    EXPECT_THAT(message_of([&] { rank.load(saved); }),
                HasSubstr("00001-data0.safetensors was altered"));
    EXPECT_THAT(rank.memory(), ::testing::Each(-1));
  });
}

TEST_F(LargeJob, TilingsThatLeaveOutAFileAreDamage) {
  save_on(1, 2);
  Manifest manifest = read_manifest(files, saved);
  manifest.tilings.at(0).runs.at(0) = {"data0", 0, manifest.tilings[0].runs[0].box};
  files.remove(saved / kManifestName);
  write_whole_file(files, saved / kManifestName, encode_manifest(manifest));
  EXPECT_THAT(Checkpoint(files, saved).verify(), ElementsAre(HasSubstr("the tilings do not say")));
  for (Tiling& tiling : manifest.tilings) tiling.runs.at(0) = {"data0", 0, tiling.runs[0].box};
  files.remove(saved / kManifestName);
  write_whole_file(files, saved / kManifestName, encode_manifest(manifest));
  load_on(2, 2, [&](SimulatedJob::Rank& rank) {
    EXPECT_THAT(message_of([&] { rank.load(saved); }),
                AllOf(HasSubstr("nothing was loaded"), HasSubstr("leave a gap")));
  });
}

}  // namespace
}  // namespace shardkeep
