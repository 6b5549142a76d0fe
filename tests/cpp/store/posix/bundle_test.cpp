// A checkpoint in one file, through failures, crashes, damage and a save over it.
#include "support/sample_checkpoint.h"
#include "support/simulated_disk.h"

namespace shardkeep {
namespace {

class BundleOnDisk : public testing::Test {
 protected:
  BundleOnDisk() {
    SimulatedDisk disk;
    save_sample(disk, {.target = path, .step = 1, .is_bundle = true});
    start = disk.image().all_synced();
  }

  void save_over(SimulatedDisk& disk) const {
    save_sample(disk, {.target = path, .step = 2, .is_bundle = true});
  }

  // Which must be whole, and after the next save alone in its directory.
  std::int64_t step_in(const DiskImage& image) const {
    SimulatedDisk disk(image);
    const std::int64_t step = step_of_whole_sample(disk, path);
    save_over(disk);
    EXPECT_THAT(disk.list(path.parent_path()), ElementsAre("last.ckpt"));
    return step;
  }

  const Path path = "/home/run/last.ckpt";
  DiskImage start;
};

TEST_F(BundleOnDisk, TheJobOrThePowerMayFailAnywhere) {
  SimulatedDisk disk(start);
  std::vector<DiskImage> moments;
  disk.on_change = [&](const DiskImage& image) { moments.push_back(image); };
  save_over(disk);
  std::mt19937_64 random(1);
  std::set<std::int64_t> steps;
  for (const DiskImage& moment : moments) {
    steps.insert(step_in(moment));
    for (const DiskImage& left : moment.after_power_loss(1, random)) steps.insert(step_in(left));
  }
  EXPECT_THAT(steps, ElementsAre(1, 2));
  for (const DiskImage& left : disk.image().after_power_loss(1, random))
    EXPECT_EQ(step_in(left), 2);
}

TEST_F(BundleOnDisk, AnyOperationMayFail) {
  SimulatedDisk undisturbed(start);
  save_over(undisturbed);
  for (int n = 0; n < std::ssize(undisturbed.operations()); ++n) {
    for (const bool after_change : {false, true}) {
      SimulatedDisk disk(start, {.failing_operation = n, .fails_after_change = after_change});
      std::int64_t least = 1;
      FirstFailure injected;
      injected.attempt([&] {
        save_over(disk);
        least = 2;
      });
      EXPECT_GE(step_in(disk.image()), least) << n;
    }
  }
}

TEST_F(BundleOnDisk, OneThatIsCutShortIsListedAsDamaged) {
  SimulatedDisk disk(start);
  const std::string whole = read_whole_file(disk, path, UINT32_MAX);
  for (const std::size_t bytes : {std::size_t{100}, whole.size() / 2, whole.size() - 1}) {
    disk.replace_bytes(path, whole.substr(0, bytes));
    const Error problem = Catalog(disk).resolve(path).front().problem.value();
    EXPECT_EQ(problem.code(), SK_ERROR_DAMAGED);
    EXPECT_THAT(problem.what(), HasSubstr("was cut short"));
  }
}

TEST_F(BundleOnDisk, AChangeInAnyFileWithinItIsFound) {
  SimulatedDisk disk(start);
  const std::string whole = read_whole_file(disk, path, UINT32_MAX);
  int changed = 0;
  for (const StoredPiece& member : read_header(*disk.open(path)).pieces) {
    if (!is_reserved_name(member.name)) continue;
    std::string altered = whole;
    altered[member.offset + member.bytes() - 1] ^= 1;
    disk.replace_bytes(path, altered);
    EXPECT_THAT(message_of([&] { step_of_whole_sample(disk, path); }), HasSubstr(member.name));
    ++changed;
  }
  EXPECT_EQ(changed, kSampleFiles - 1);
}

TEST_F(BundleOnDisk, AReaderKeepsTheOneThatItHolds) {
  SimulatedDisk disk(start);
  PosixStore store(disk);
  const std::unique_ptr<Checkpoint> held = Checkpoint::hold(store, path);
  save_over(disk);
  EXPECT_EQ(step_of_whole_sample(*held), 1);
  EXPECT_FALSE(held->is_current());
}

}  // namespace
}  // namespace shardkeep
