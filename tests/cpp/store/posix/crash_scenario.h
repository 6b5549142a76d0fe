// A save into a run's directory on a simulated disk, and what must hold however it ends.
#pragma once

#include <algorithm>
#include <set>

#include "store/posix/leftovers.h"
#include "support/sample_checkpoint.h"
#include "support/simulated_disk.h"

namespace shardkeep {

// Paths are relative to the run's directory. Steps are distinct, and rise.
struct CrashScenario {
  std::string name;
  std::vector<SavePlan> before;
  FileTree foreign;  // files that a user adds to that
  SavePlan save;
  bool links = false;  // to the last of `before`
  // The run's directory is new, and the last of `before` is a copy in another: all unsynced.
  bool starts_from_copy = false;
  DiskFaults disk;
  std::set<std::int64_t> may_go;  // the steps that it overwrites or prunes
  Names spare_syncs;  // the ends of their paths; only another scenario or a recovery needs them
};

inline void PrintTo(const CrashScenario& scenario, std::ostream* out) { *out << scenario.name; }

class CrashTrial {
 public:
  struct Moment {
    DiskImage image;
    bool is_committed = false;  // the save had said so
  };

  inline static const Path kRun = "/home/user/run";

  explicit CrashTrial(CrashScenario scenario) : scenario_(std::move(scenario)) {
    SimulatedDisk disk;
    create_directories(disk, kRun.parent_path());
    for (const SavePlan& plan : scenario_.before) {
      const Manifest manifest = save_sample(disk, placed(plan));
      if (scenario_.links) scenario_.save.earlier = {kRun / plan.target, manifest.id};
      hook_files_[plan.step] = plan.hook_files;
    }
    write_tree(disk, kRun, scenario_.foreign);
    start_ = disk.image().all_synced();
    if (scenario_.starts_from_copy) start_from_copy(disk);

    const SavePlan& save = scenario_.save;
    FileTree& written = hook_files_[save.step] = save.hook_files;
    if (save.adds) written.merge(FileTree(scenario_.before.back().hook_files));
    next_ = {.target = save.target, .step = save.step + 1, .hook_files = {{"unet/next", "next"}}};
    hook_files_[next_.step] = next_.hook_files;
  }

  const CrashScenario& scenario() const { return scenario_; }
  const DiskImage& start() const { return start_; }

  // Returns the moment at which it ended, well or not, and notes each at which the disk changed.
  Moment run_save(SimulatedDisk& disk, std::vector<Moment>* moments = nullptr) const {
    bool is_committed = false;
    SavePlan plan = placed(scenario_.save);
    plan.on_commit = [&] {
      is_committed = true;
      if (moments != nullptr) moments->push_back({disk.image(), true});
    };
    if (moments != nullptr) {
      disk.on_change = [&](const DiskImage& image) { moments->push_back({image, is_committed}); };
    }
    try {
      save_sample(disk, plan);
    } catch (const Error& error) {
      if (!std::string_view(error.what()).ends_with("injected")) throw;
    }
    disk.on_change = nullptr;
    return {disk.image(), is_committed};
  }

  // What a job does first when it starts again. It need not clear a directory that it only saves
  // in.
  enum class Recovery { kClear, kLoad, kSave };

  void recover(SimulatedDisk& disk, Recovery recovery) const {
    Catalog catalog(disk);
    if (recovery == Recovery::kClear) {
      clear_leftovers(disk, catalog, kRun, scenario_.disk.has_locks ? DeadJob() : "");
    } else if (recovery == Recovery::kLoad) {
      for (const Listing& listing : catalog.list(kRun)) complete_commit(disk, listing);
    } else {
      save_sample(disk, placed(next_));
    }
  }

  // What is wrong at that moment, or once a job has recovered from it. Empty if nothing.
  std::string find_fault(const Moment& moment, Recovery recovery) const {
    SimulatedDisk disk(moment.image, scenario_.disk);
    try {
      const std::set<std::int64_t> steps = whole_steps(disk);
      check_none_is_lost(steps, moment.is_committed);
      recover(disk, recovery);
      if (recovery != Recovery::kSave) {
        require(whole_steps(disk) == steps, "recovery changed which checkpoints there are");
        check_files(disk, recovery == Recovery::kClear);
        recover(disk, Recovery::kSave);
      }
      require(whole_steps(disk).contains(next_.step), "the next save is not there");
      // A save clears only its own target and what lies beside it, and only by their locks.
      if (!scenario_.disk.has_locks ||
          (recovery != Recovery::kClear && !scenario_.foreign.empty())) {
        recover(disk, Recovery::kClear);
      }
      check_files(disk, true);
      return "";
    } catch (const Error& error) {
      SimulatedDisk unrecovered(moment.image);
      std::string fault = fmt::format("{}\nThe disk had:", error.what());
      for (const auto& [path, bytes] : read_tree(unrecovered, kRun)) {
        fault += fmt::format("\n  {} ({} bytes)", path, bytes.size());
      }
      return fault;
    }
  }

 private:
  static SavePlan placed(SavePlan plan) {
    plan.target = kRun / plan.target;
    return plan;
  }

  static void require(bool holds, const std::string& otherwise) {
    if (!holds) throw Error(SK_ERROR_INTERNAL, "{}", otherwise);
  }

  void start_from_copy(SimulatedDisk& saved) {
    SimulatedDisk disk;
    std::optional<FileSet>& earlier = scenario_.save.earlier;
    earlier = {"/copy", earlier.value_or(FileSet()).id};
    write_tree(disk, "/copy", read_tree(saved, kRun / scenario_.before.back().target));
    for (const Path& directory : {Path("/home"), kRun.parent_path(), kRun}) {
      disk.create_directory(directory);
    }
    scenario_.before.clear();
    start_ = disk.image();
  }

  bool has_foreign_files(const std::string& name) const {
    const auto first = scenario_.foreign.lower_bound(name + '/');
    return first != scenario_.foreign.end() && first->first.starts_with(name + '/');
  }

  // Changes nothing, as `shardkeep verify` would not.
  std::set<std::int64_t> whole_steps(SimulatedDisk& disk) const {
    std::set<std::int64_t> steps;
    std::set<std::string> names;
    std::int64_t newer = INT64_MAX;
    for (const Listing& listing : Catalog(disk).list(kRun)) {
      if (listing.problem) throw listing.problem->within(listing.path.string());
      require(step_of_whole_sample(disk, listing.path) < std::exchange(newer, listing.step),
              "an older checkpoint is listed as the newer");
      steps.insert(listing.step);
      names.insert(listing.path.filename());
    }
    for (const std::string& name : disk.list(kRun)) {
      require(!is_numbered_name(name) || names.contains(name) || has_foreign_files(name),
              name + " is half a checkpoint");
    }
    return steps;
  }

  void check_none_is_lost(const std::set<std::int64_t>& steps, bool is_committed) const {
    const bool has_new = steps.contains(scenario_.save.step) || steps.contains(next_.step);
    require(has_new || !is_committed, "a checkpoint that was reported committed is lost");
    for (const SavePlan& old : scenario_.before) {
      require(steps.contains(old.step) || (has_new && scenario_.may_go.contains(old.step)),
              old.target.string() + " is lost");
    }
  }

  // Unless it `is_cleared`, what has a reserved name or is no checkpoint may have more.
  void check_files(SimulatedDisk& disk, bool is_cleared) const {
    FileTree found = read_tree(disk, kRun);
    std::set<std::string> checkpoints;
    const auto take = [&](const std::string& path, const std::string& content) {
      require(found.contains(path) && found.extract(path).mapped() == content,
              path + " is missing, or has other bytes");
    };
    for (const Listing& listing : Catalog(disk).list(kRun)) {
      const std::string& name = *checkpoints.insert(listing.path.filename()).first;
      found.erase(Path(name) / kManifestName);
      take(Path(name) / kReadmeName, std::string(kReadmeText));
      for (const FileRecord& file : read_manifest(disk, listing.path).files) {
        found.erase(Path(name) / file.name);
      }
      for (const auto& [path, content] : hook_files_.at(listing.step)) {
        take(Path(name) / path, content);
      }
    }
    for (const auto& [path, content] : scenario_.foreign) {
      const bool is_taken =
          scenario_.save.retention.takes_foreign_files && !disk.status(kRun / *Path(path).begin());
      if (!is_taken) take(path, content);
    }
    for (const auto& [path, content] : found) {
      const Path parts = path;
      const bool may_stay = !checkpoints.contains(*parts.begin()) ||
                            is_reserved_name(std::next(parts.begin())->string());
      require(!is_cleared && may_stay, path + " is left over");
    }
  }

  CrashScenario scenario_;
  DiskImage start_;
  std::map<std::int64_t, FileTree> hook_files_;  // by step
  SavePlan next_;
};

}  // namespace shardkeep
