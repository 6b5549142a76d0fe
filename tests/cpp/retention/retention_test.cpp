#include "retention/retention.h"

#include "store/posix/leftovers.h"
#include "support/sample_checkpoint.h"
#include "support/simulated_disk.h"
#include "support/support.h"

namespace shardkeep {
namespace {

class Retaining : public testing::Test {
 protected:
  static Path path_of(std::int64_t step) { return fmt::format("/run/checkpoint-{}", step); }

  std::string save(std::int64_t step, const Metrics& metrics = {}) {
    const Manifest manifest =
        save_sample(disk, {.target = path_of(step), .step = step, .metrics = metrics});
    prune(store, catalog, path_of(step), manifest.ancestry, rules);
    return manifest.id;
  }

  std::set<std::int64_t> steps() {
    std::set<std::int64_t> found;
    for (const Listing& listing : catalog.list("/run")) found.insert(listing.step);
    return found;
  }

  SimulatedDisk disk;
  PosixStore store{disk};
  Catalog catalog{disk};
  Retention rules;
};

TEST_F(Retaining, WithNoCountAllStay) {
  for (const int step : {1, 2, 3}) save(step);
  EXPECT_THAT(steps(), ElementsAre(1, 2, 3));
}

TEST_F(Retaining, TheNewestAreThoseCommittedLast) {
  rules.newest = 2;
  for (const int step : {30, 40, 10, 20}) save(step);
  EXPECT_THAT(steps(), ElementsAre(10, 20));
}

TEST_F(Retaining, AnotherJobsNewerCheckpointStays) {
  for (const int step : {1, 2, 3}) save(step);
  prune(store, catalog, path_of(2), read_manifest(disk, path_of(2)).ancestry, {.newest = 1});
  EXPECT_THAT(steps(), ElementsAre(2, 3));
}

TEST_F(Retaining, ASparedCheckpointCountsAsKeptButNeverTakesTheNewestsPlace) {
  rules = {.newest = 3, .spared = path_of(1)};
  for (const int step : {1, 2, 3, 4}) save(step);
  EXPECT_THAT(steps(), ElementsAre(1, 3, 4));
  rules.newest = 1;
  save(5);
  EXPECT_THAT(steps(), ElementsAre(1, 5));
}

TEST_F(Retaining, TheBestStayAndATieGoesToTheEarlier) {
  rules = {.best = 2, .metric = "loss"};
  save(1, {{"loss", 0.5}});
  save(2, {{"loss", 0.1}});
  save(3, {{"loss", 0.5}});
  save(4, {{"other", 0}});
  save(5, {{"loss", 0.9}});
  EXPECT_THAT(steps(), ElementsAre(1, 2, 5));
  rules = {.best = 1, .metric = "loss", .higher_is_better = true};
  save(6);
  EXPECT_THAT(steps(), ElementsAre(5, 6));
}

TEST_F(Retaining, ADamagedCheckpointIsNeitherBestNorAMilestoneBesideAWholeOne) {
  rules = {.best = 1, .metric = "loss", .every_steps = 10};
  catalog.note_damaged(save(1, {{"loss", 0.1}}));
  save(2, {{"loss", 0.2}});
  catalog.note_damaged(save(10));
  catalog.note_damaged(save(20));
  save(21);
  save(22);
  EXPECT_THAT(steps(), ElementsAre(2, 10, 21, 22));
}

TEST_F(Retaining, TheFirstOfEachIntervalStaysForGood) {
  rules.every_steps = 100;
  for (const int step : {0, 70, 140, 199, 200, 280, 420, 490}) save(step);
  EXPECT_THAT(steps(), ElementsAre(140, 200, 420, 490));
  for (const int step : {110, 120, 130}) save(step);
  EXPECT_THAT(steps(), ElementsAre(110, 130, 140, 200, 420));
}

TEST_F(Retaining, OtherNamesNeitherPruneNorArePruned) {
  save(1);
  save_sample(disk, {.target = "/run/best", .step = 2, .retention = {.newest = 1}});
  EXPECT_THAT(steps(), ElementsAre(1, 2));
  rules.newest = 1;
  save(3);
  EXPECT_THAT(steps(), ElementsAre(2, 3));
}

TEST_F(Retaining, WhereASyncMayNotLastThePreviousStaysBesideASparedOne) {
  rules = {.newest = 2, .spared = path_of(1), .keeps_previous = true};
  for (const int step : {1, 2, 3, 4}) save(step);
  EXPECT_THAT(steps(), ElementsAre(1, 3, 4));
}

TEST_F(Retaining, OneWhoseRemovalIsRefusedOnlyAtTheLastGetsItsNameBack) {
  struct Stubborn : ForwardingFiles {
    using ForwardingFiles::ForwardingFiles;
    void remove(const Path&) override { throw Error(SK_ERROR_IO, "refused"); }
  } stubborn(disk);
  for (const int step : {1, 2}) save(step);
  const Ancestry ancestry = read_manifest(disk, path_of(2)).ancestry;
  PosixStore stubborn_store(stubborn);
  EXPECT_THAT(
      message_of([&] { prune(stubborn_store, catalog, path_of(2), ancestry, {.newest = 1}); }),
      HasSubstr("checkpoint-1 stays"));
  EXPECT_EQ(step_of_whole_sample(disk, path_of(1)), 1);
}

class Clearing : public InDirectory {
 protected:
  void clear(const DeadJob& dead = std::nullopt) { clear_leftovers(files, catalog, run, dead); }

  Catalog catalog{files};
  const Path run = root / "run";
};

TEST_F(Clearing, LeavesLiveSavesAndWhatIsNotALeftover) {
  save_sample(files, {.target = run / "checkpoint-1"});
  save_sample(files, {.target = run / "checkpoint-2"});
  save_sample(files, {.target = run / "checkpoint-3"});
  const Staging beside(files, run / "checkpoint-4");
  Staging inside(files, run / "checkpoint-1");
  inside.lock_target();
  files.remove(run / "checkpoint-2" / kManifestName);
  std::filesystem::resize_file(run / "checkpoint-3" / kManifestName, 100);
  write_tree(files, run,
             {{"_shardkeep-job.json", "{}"},
              {"checkpoint-1/" + data_file_name(inside.id(), 0, "data0"), "on its way in"}});
  const FileTree before = read_tree(files, run);
  clear();
  EXPECT_EQ(read_tree(files, run), before);
}

// Its lock is free here, as on GPFS.
class AnotherHostsSave : public Clearing {
 protected:
  AnotherHostsSave() { write_tree(files, run, left); }

  void age(const std::string& path) {
    std::filesystem::last_write_time(
        run / path, std::filesystem::file_time_type::clock::now() - std::chrono::hours(2));
  }

  const std::string holder = "another-boot 4026531836 77 node2";
  const std::string staging = "_shardkeep-0123456789abcdef";
  const FileTree left{
      {staging + ".lock", holder}, {staging + "/draft/file", ""}, {kCommitLockName, holder}};
};

TEST_F(AnotherHostsSave, StaysUntilItsJobIsKnownToBeDead) {
  clear();
  clear("another-boot 4026531836 78 node2");
  EXPECT_EQ(read_tree(files, run), left);
  clear(holder);
  EXPECT_THAT(files.list(run), IsEmpty());
}

TEST_F(AnotherHostsSave, GoesOnceNothingInItHasBeenWrittenForLong) {
  for (const char* end : {".lock", "", "/draft"}) age(staging + end);
  clear();
  EXPECT_EQ(read_tree(files, run), left);
  age(staging + "/draft/file");
  clear();
  EXPECT_THAT(files.list(run), ElementsAre(kCommitLockName));
}

TEST_F(AnotherHostsSave, HoldsUpACommitForAsLongAsOneMayTake) {
  EXPECT_FALSE(files.create_lock(run / kCommitLockName));
  EXPECT_FALSE(files.take_abandoned_lock(run / kCommitLockName));
  const CommitLock taken(files, run, std::chrono::seconds(0));
  EXPECT_TRUE(files.is_locked(run / kCommitLockName));
}

TEST_F(Clearing, AJobsClaimHidesNoLostManifestAndStays) {
  save_sample(files, {.target = run});
  files.remove(run / kManifestName);
  write_tree(files, run, {{"_shardkeep-job.json", "{}"}});
  clear("");
  EXPECT_EQ(files.list(run).size(), kSampleFiles);
  EXPECT_TRUE(catalog.resolve(run).front().problem);
}

TEST_F(Clearing, NeitherItNorPruningFollowsALink) {
  save_sample(files, {.target = root / "archive"});
  write_tree(files, root / "archive", {{"_shardkeep-0123456789abcdef/dead", ""}});
  const FileTree before = read_tree(files, root / "archive");
  create_directories(files, run);
  std::filesystem::create_directory_symlink(root / "archive", run / "checkpoint-1");
  save_sample(files, {.target = run / "checkpoint-2", .retention = {.newest = 1}});
  clear("");
  EXPECT_EQ(read_tree(files, run / "checkpoint-1"), before);
}

}  // namespace
}  // namespace shardkeep
