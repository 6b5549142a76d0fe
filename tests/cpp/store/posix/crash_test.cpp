// Whole or absent, whichever operation of a save fails and wherever the job or the power does.
#include "store/posix/crash_scenario.h"

namespace shardkeep {
namespace {

using Moment = CrashTrial::Moment;
using Recovery = CrashTrial::Recovery;

SavePlan plain_save(const char* target, std::int64_t step) { return {target, step}; }

// Some of its files have the same names at every step, and some do not.
SavePlan hooked_save(const char* target, std::int64_t step) {
  const std::string text = std::to_string(step);
  return {target,
          step,
          {{"state", text}, {"unet/weights", text}, {"unet/" + text, text}, {text + "/x", text}}};
}

SavePlan pruning_save(bool takes_foreign_files) {
  return {.target = "checkpoint-3",
          .step = 3,
          .retention = {.newest = 2, .takes_foreign_files = takes_foreign_files}};
}

std::vector<CrashScenario> crash_scenarios() {
  const SavePlan plain = plain_save("checkpoint-1", 1);
  const SavePlan hooked = hooked_save("checkpoint-1", 1);
  const SavePlan second = plain_save("checkpoint-2", 2);
  const SavePlan over = plain_save("checkpoint-1", 2);
  const SavePlan hooked_over = hooked_save("checkpoint-1", 2);
  const FileTree notes{{"checkpoint-1/notes", "mine"}, {"checkpoint-1/unet/notes", "mine"}};
  SavePlan adding = hooked_over;
  adding.adds = true;
  return {
      {.name = "New", .before = {plain}, .save = second},
      {.name = "NewWithHooks",
       .before = {plain},
       .save = hooked_save("checkpoint-2", 2),
       .spare_syncs = {"draft/checkpoint-2/"}},
      {.name = "NewWithLinks", .before = {plain}, .save = second, .links = true},
      {.name = "NewWhereLinksFail",
       .before = {plain},
       .save = second,
       .links = true,
       .disk = {.has_links = false}},
      {.name = "NewFromAnUnsyncedCopy",
       .before = {plain},
       .save = second,
       .links = true,
       .starts_from_copy = true},
      {.name = "IntoAUsersDirectory",
       .foreign = notes,
       .save = hooked,
       .spare_syncs = {"run/checkpoint-1"}},
      {.name = "Overwrite",
       .before = {plain},
       .save = over,
       .links = true,
       .may_go = {1},
       .spare_syncs = {"run/checkpoint-1"}},
      {.name = "OverwriteWithHooks",
       .before = {hooked},
       .foreign = notes,
       .save = hooked_over,
       .may_go = {1},
       .spare_syncs = {"run/checkpoint-1", "run/checkpoint-1/unet"}},
      {.name = "OverwriteThatDropsHooks",
       .before = {hooked},
       .foreign = notes,
       .save = over,
       .may_go = {1},
       .spare_syncs = {"run/checkpoint-1"}},
      {.name = "OverwriteThatAdds",
       .before = {hooked},
       .save = adding,
       .may_go = {1},
       .spare_syncs = {"run/checkpoint-1"}},
      {.name = "OverwriteWithoutLocks",
       .before = {hooked},
       .save = hooked_over,
       .disk = {.has_locks = false},
       .may_go = {1},
       .spare_syncs = {"run/checkpoint-1", "run/checkpoint-1/unet"}},
      {.name = "Prune",
       .before = {hooked, second},
       .save = pruning_save(false),
       .links = true,
       .may_go = {1}},
      {.name = "PruneAroundForeignFiles",
       .before = {hooked, second},
       .foreign = notes,
       .save = pruning_save(false),
       .may_go = {1},
       .spare_syncs = {"run/checkpoint-1"}},
      {.name = "PruneWithForeignFiles",
       .before = {hooked, second},
       .foreign = notes,
       .save = pruning_save(true),
       .may_go = {1}},
  };
}

// Judges each distinct state that a crash can leave, or one in `thinning` of them.
class CrashJudge {
 public:
  CrashJudge(const CrashTrial& trial, int thinning) : trial_(trial), thinning_(thinning) {}

  const std::string& fault() const { return fault_; }
  int judged() const { return judged_; }

  void kill_at(const Moment& moment) {
    if (!fault_.empty() || !dice_.one_in(thinning_)) return;
    fault_ = trial_.find_fault(moment, static_cast<Recovery>(judged_++ % 3));
  }

  void lose_power_at(const Moment& moment) {
    for (const DiskImage& image : moment.image.after_power_loss(is_soak() ? 16 : 1, random_)) {
      if (seen_.emplace(image.fingerprint(), moment.is_committed).second) {
        kill_at({image, moment.is_committed});
      }
    }
  }

 private:
  const CrashTrial& trial_;
  const int thinning_;
  Dice dice_;
  std::mt19937_64 random_{1};
  std::set<std::pair<std::size_t, bool>> seen_;
  std::string fault_;
  int judged_ = 0;
};

std::vector<Moment> moments_of_save(const CrashTrial& trial, int ignored_sync = -1) {
  DiskFaults faults = trial.scenario().disk;
  faults.ignored_sync = ignored_sync;
  SimulatedDisk disk(trial.start(), faults);
  std::vector<Moment> moments;
  trial.run_save(disk, &moments);
  return moments;
}

std::vector<Moment> moments_of_recovery(const CrashTrial& trial, const Moment& crash,
                                        Recovery recovery, int ignored_sync = -1) {
  DiskFaults faults = trial.scenario().disk;
  faults.ignored_sync = ignored_sync;
  SimulatedDisk disk(crash.image, faults);
  std::vector<Moment> moments;
  disk.on_change = [&](const DiskImage& image) { moments.push_back({image, crash.is_committed}); };
  trial.recover(disk, recovery);
  return moments;
}

// The sanitized builds run the same code, many times slower.
int crash_thinning() { return kSanitizer.empty() ? 1 : is_soak() ? 20 : 100; }

class Crash : public testing::TestWithParam<CrashScenario> {
 protected:
  void TearDown() override {
    EXPECT_EQ(judge.fault(), "");
    EXPECT_TRUE(judge.judged() > 0 || failures > 0 || !kSanitizer.empty());
    RecordProperty("failures", failures);
    RecordProperty("states", judge.judged());
  }

  const CrashTrial trial{GetParam()};
  CrashJudge judge{trial, crash_thinning()};
  int failures = 0;
};

TEST_P(Crash, AnyOperationMayFail) {
  SimulatedDisk undisturbed(trial.start(), GetParam().disk);
  ASSERT_TRUE(trial.run_save(undisturbed).is_committed);
  const std::vector<bool>& changes = undisturbed.operations();
  RecordProperty("operations", static_cast<int>(changes.size()));
  CrashJudge all(trial, 1);
  Dice dice;
  for (int n = 0; n < std::ssize(changes); ++n) {
    for (const bool after_change : {false, true}) {
      if ((after_change && !changes[n]) || !dice.one_in(crash_thinning())) continue;
      DiskFaults faults = GetParam().disk;
      faults.failing_operation = n;
      faults.fails_after_change = after_change;
      SimulatedDisk disk(trial.start(), faults);
      const Moment end = trial.run_save(disk);
      all.kill_at(end);
      ASSERT_EQ(all.fault(), "") << "operation " << n << ", after its change: " << after_change;
      // A directory above the run's that cannot be synced is taken to need none.
      if ((is_soak() || dice.one_in(10)) && !GetParam().starts_from_copy) judge.lose_power_at(end);
    }
  }
  failures = all.judged();
}

TEST_P(Crash, TheJobOrThePowerMayFailAnywhere) {
  const std::vector<Moment> moments = moments_of_save(trial);
  ASSERT_TRUE(moments.back().is_committed);
  RecordProperty("moments", static_cast<int>(moments.size()));
  for (const Moment& moment : moments) {
    judge.kill_at(moment);
    judge.lose_power_at(moment);
  }
}

// The first crash is a kill, which leaves the recovery to rest on what is not yet synced.
TEST_P(Crash, RecoveryMayCrashToo) {
  Dice dice;
  for (const Moment& crash : moments_of_save(trial)) {
    for (const Recovery recovery : {Recovery::kClear, Recovery::kLoad, Recovery::kSave}) {
      if (!dice.one_in(is_soak() ? crash_thinning() : 10)) continue;
      for (const Moment& moment : moments_of_recovery(trial, crash, recovery)) {
        if (!dice.one_in(is_soak() && recovery != Recovery::kSave ? 1 : 20)) continue;
        judge.kill_at(moment);
        judge.lose_power_at(moment);
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, Crash, testing::ValuesIn(crash_scenarios()),
                         [](const auto& info) { return info.param.name; });

// Shows that the tests above can fail.
class MissingSync : public testing::TestWithParam<CrashScenario> {
 protected:
  void SetUp() override {
    if (!kSanitizer.empty()) GTEST_SKIP() << "it tests the tests, and needs all of their states";
  }

  // From the end, since a missing sync shows only in what follows it.
  static bool shows_a_fault(const CrashTrial& trial, const std::vector<Moment>& moments) {
    CrashJudge judge(trial, 1);
    for (auto moment = moments.rbegin(); moment != moments.rend(); ++moment) {
      judge.lose_power_at(*moment);
      if (!judge.fault().empty()) return true;
    }
    return false;
  }
};

TEST_P(MissingSync, OfASaveIsCaught) {
  const CrashTrial trial(GetParam());
  SimulatedDisk disk(trial.start(), GetParam().disk);
  trial.run_save(disk);
  Names spare = GetParam().spare_syncs;
  int caught = 0;
  for (int n = 0; n < std::ssize(disk.syncs()); ++n) {
    const std::optional<Path>& path = disk.syncs()[n];
    if (!path) continue;
    const bool is_spare = !spare.empty() && path->string().ends_with(spare.front());
    if (is_spare) spare.erase(spare.begin());
    if (is_spare && !is_soak()) continue;  // to find nothing takes every state
    EXPECT_EQ(shows_a_fault(trial, moments_of_save(trial, n)), !is_spare) << n << ", of " << *path;
    caught += is_spare ? 0 : 1;
  }
  EXPECT_THAT(spare, IsEmpty());
  RecordProperty("caught", caught);
}

INSTANTIATE_TEST_SUITE_P(, MissingSync, testing::ValuesIn(crash_scenarios()),
                         [](const auto& info) { return info.param.name; });

class MissingSyncOfARecovery : public MissingSync {
 protected:
  static bool is_caught(const std::string& scenario, Recovery recovery) {
    const std::vector<CrashScenario> all = crash_scenarios();
    const CrashTrial trial(*std::find_if(all.begin(), all.end(),
                                         [&](const auto& one) { return one.name == scenario; }));
    const std::vector<Moment> crashes = moments_of_save(trial);
    return std::any_of(crashes.rbegin(), crashes.rend(), [&](const Moment& crash) {
      return shows_a_fault(trial, moments_of_recovery(trial, crash, recovery, 0));
    });
  }
};

TEST_F(MissingSyncOfARecovery, BeforeItRollsForwardIsCaught) {
  EXPECT_TRUE(is_caught("OverwriteThatAdds", Recovery::kLoad));
}

TEST_F(MissingSyncOfARecovery, BeforeItEmptiesTheTrashIsCaught) {
  EXPECT_TRUE(is_caught("Prune", Recovery::kClear));
}

TEST(ATargetThatAppearsDuringASave, IsMergedWithAtAnyMoment) {
  for (int moment = 0;; moment += kSanitizer.empty() ? 1 : 7) {
    SimulatedDisk disk;
    disk.create_directory("/run");
    int changes = 0;
    disk.on_change = [&](const DiskImage& /*image*/) {
      if (changes++ == moment) write_tree(disk, "/run/out", {{"notes", "mine"}});
    };
    save_sample(disk, hooked_save("/run/out", 1));
    if (changes <= moment) break;
    ASSERT_THAT(disk.list("/run"), ElementsAre("out")) << moment;
    ASSERT_EQ(read_tree(disk, "/run/out").size(), kSampleFiles + 5) << moment;
    std::mt19937_64 random(1);
    SimulatedDisk after(disk.image().after_power_loss(0, random).front());
    ASSERT_EQ(step_of_whole_sample(after, "/run/out"), 1);
  }
}

}  // namespace
}  // namespace shardkeep
