#include "ops/load/local_copy.h"

#include <set>

#include "format/file_check.h"

namespace shardkeep {
namespace {

// The files of a copy that a rank can see. The clock is 0 unless the manifest is among them.
struct SeenCopy {
  Path path;
  std::int64_t clock = 0;
  Names names;
  bool must_be_drained = false;
  SHARDKEEP_FIELDS(path, clock, names, must_be_drained)
};

struct SeenCopies {
  std::vector<SeenCopy> copies;
  std::int64_t drained_clock = 0;
  SHARDKEEP_FIELDS(copies, drained_clock)
};

// For each name in a copy, the rank that verifies it, and serves it to those that lack it.
struct SpreadCopy {
  Path path;
  std::map<std::string, int> holders;
  SHARDKEEP_FIELDS(path, holders)
};

// A rank reads its own host's file only if it is the very one that was verified.
class SpreadFiles final : public Files {
 public:
  SpreadFiles(const Rounds& rounds, SpreadCopy copy, const std::set<int>& neighbours)
      : copy_(std::move(copy)) {
    for (const auto& [name, rank] : copy_.holders) {
      if (!neighbours.contains(rank) && !others_.contains(rank))
        others_[rank] = rounds.files_of(rank);
    }
  }

  std::optional<FileStatus> status(const Path& path) override { return at(path).status(path); }
  Names list(const Path& path) override { return at(path).list(path); }
  std::unique_ptr<InputFile> open(const Path& path) override { return at(path).open(path); }
  std::unique_ptr<OutputFile> create(const Path& path) override { return at(path).create(path); }
  void create_directory(const Path& path) override { at(path).create_directory(path); }
  void remove(const Path& path) override { at(path).remove(path); }
  void sync_file(const Path& path) override { at(path).sync_file(path); }

 private:
  Files& at(const Path& path) {
    const Path within = path.lexically_relative(copy_.path);
    const auto holder = copy_.holders.find(within.empty() ? "" : *within.begin());
    if (holder == copy_.holders.end() || !others_.contains(holder->second))
      return posix_file_system();
    return *others_.at(holder->second);
  }

  const SpreadCopy copy_;
  std::map<int, std::unique_ptr<Files>> others_;
};

SeenCopies look_at_tier(const LocalTier& tier, const std::optional<Path>& only) {
  FileSystem& files = posix_file_system();
  SeenCopies seen{.drained_clock = tier.drained_clock()};
  for (const std::string& id : files.list(tier.folder())) {
    for (const std::string& name : is_id(id) ? files.list(tier.folder() / id) : Names()) {
      const FileSet copy = tier.place_of(name, id);
      const Path& path = copy.directory;
      if (is_scratch_name(name) || path != only.value_or(path)) continue;
      const std::optional<Listing> head = find_commit(files, path, id);
      seen.copies.push_back(
          {path, head ? head->moment.clock : 0, files.list(path), tier.must_be_drained(copy)});
    }
  }
  return seen;
}

// Another job that is alive removes its copies at any time, and writes over their files.
bool is_in_use(Job& job) {
  const Path& run = job.config.checkpoint_dir;
  return !job.holds(run) && job.store->find_claimant(run).value_or(Claimant()).is_alive;
}

// A directory that lacks what was drained to it has been emptied or set back on purpose.
std::int64_t find_least_clock(Job& job, const std::vector<SeenCopies>& all) {
  std::int64_t newest = 0;
  bool has_damage = false;  // which may hide what was drained
  for (const Listing& one : job.catalog.list(job.config.checkpoint_dir)) {
    newest = std::max(newest, one.moment.clock);
    has_damage = has_damage || one.problem;
  }
  const auto was_set_back = [&](const SeenCopies& one) {
    return one.drained_clock > newest && !has_damage;
  };
  return std::ranges::any_of(all, was_set_back) ? INT64_MAX : std::max<std::int64_t>(newest, 1);
}

// Newest first.
std::vector<SpreadCopy> spread_copies(const std::vector<SeenCopies>& all,
                                      std::int64_t least_clock) {
  std::map<std::int64_t, Path, std::greater<>> by_clock;
  std::map<Path, std::map<std::string, std::vector<int>>> seers;
  for (int rank = 0; rank < std::ssize(all); ++rank) {
    for (const SeenCopy& copy : all[rank].copies) {
      if (copy.clock >= least_clock) by_clock[copy.clock] = copy.path;
      for (const std::string& name : copy.names) seers[copy.path][name].push_back(rank);
    }
  }
  std::vector<SpreadCopy> copies;
  for (const auto& [clock, path] : by_clock) {
    SpreadCopy& copy = copies.emplace_back(SpreadCopy{path});
    for (const auto& [name, ranks] : seers[path]) {
      const auto wrote_it = [&name = name](int rank) { return !part_in(name, rank).empty(); };
      const auto writer = std::ranges::find_if(ranks, wrote_it);
      copy.holders[name] =
          writer != ranks.end() ? *writer : ranks[copy.holders.size() % ranks.size()];
    }
  }
  return copies;
}

// The latest copy that is ahead of the run's directory, if no host has its manifest. Only its name
// then tells how late it is.
std::optional<std::string> find_copy_without_manifest(Job& job,
                                                      const std::vector<SeenCopies>& all) {
  const auto is_before = [](const std::string& a, const std::string& b) {
    return a.size() != b.size() ? a.size() < b.size() : a < b;
  };
  std::map<std::string, bool, decltype(is_before)> has_manifest;
  for (const Listing& one : job.catalog.list(job.config.checkpoint_dir)) {
    const std::string name = one.path.filename();
    if (is_numbered_name(name)) has_manifest[name] = true;
  }
  for (const SeenCopies& seen : all) {
    for (const SeenCopy& copy : seen.copies) has_manifest[copy.path.filename()] |= copy.clock > 0;
  }
  if (has_manifest.empty() || has_manifest.rbegin()->second) return std::nullopt;
  return has_manifest.rbegin()->first;
}

void warn_of_lost_copy(const Job& job, const Rounds& rounds, const std::string& name,
                       const std::string& damage) {
  rounds.trainer().log(
      SK_LOG_WARNING,
      fmt::format("the hosts no longer have all of {} in checkpoint.local_dir ({}), so it is not "
                  "loaded from there. {}",
                  name, damage,
                  job.config.is_local_only
                      ? "Unless checkpoint.dir has it, this job's first save removes the rest. To "
                        "resume from it, restart before that on the hosts that saved it"
                      : "No action is needed"));
}

// A name that nobody holds is missing for rank 0.
std::string find_own_damage(const Rounds& rounds, const SpreadCopy& copy, const Manifest& manifest,
                            const OnChunk& on_chunk) {
  std::vector<ExpectedFile> expected;
  expected.reserve(manifest.files.size());
  for (const FileRecord& one : manifest.files)
    expected.push_back({one.name, one.bytes, one.checksum});
  for (const Attachment& one : manifest.attached) {
    if (one.is_regular()) expected.push_back({one.path, one.bytes, one.checksum});
  }
  for (const ExpectedFile& file : expected) {
    const auto holder = copy.holders.find(file.path.substr(0, file.path.find('/')));
    if ((holder != copy.holders.end() ? holder->second : 0) != rounds.rank()) continue;
    if (auto damage = find_damage(posix_file_system(), copy.path, file, on_chunk)) return *damage;
  }
  return "";
}

// Returns what is wrong with it, if anything.
std::string try_copy(Job& job, Rounds& rounds, const SpreadCopy& copy, Choice& choice) {
  choice.clear();
  choice.server = rounds.serve_files(posix_file_system(), {}, copy.path);
  const std::vector<int> hosts =
      rounds.decide(job.home.host, [](std::vector<int> all) { return all; });
  std::set<int> neighbours;
  for (int rank = 0; rank < rounds.ranks(); ++rank) {
    if (hosts[rank] == job.home.host) neighbours.insert(rank);
  }
  choice.remote = std::make_unique<SpreadFiles>(rounds, copy, neighbours);
  return find_first_damage(rounds, [&] {
    choice.checkpoint = std::make_unique<Checkpoint>(*choice.remote, copy.path);
    const Manifest& manifest = choice.checkpoint->manifest();
    const std::string damage =
        find_own_damage(rounds, copy, manifest, [&](std::uint64_t) { rounds.check(); });
    if (!damage.empty()) throw Error(SK_ERROR_DAMAGED, "{}", damage);
  });
}

}  // namespace

bool choose_local_copy(Job& job, Rounds& rounds, const std::optional<Path>& path, Choice& choice) {
  const LocalTier& tier = job.tier.value();
  // A framework names what it has found.
  const std::optional<Path> named = path && is_within(*path, tier.folder()) ? path : std::nullopt;
  const Path& run = job.config.checkpoint_dir;
  const Path asked = path ? job.home.locate(*path) : run;
  const bool is_one_of_run =
      asked.parent_path() == run && is_numbered_name(asked.filename().string());
  const bool applies = named || asked == run || is_one_of_run;
  if (!rounds.decide(applies, are_all_true)) return false;
  const std::vector<SpreadCopy> copies =
      rounds.decide(look_at_tier(tier, named), [&](const std::vector<SeenCopies>& all) {
        if (is_in_use(job)) return std::vector<SpreadCopy>();
        if (is_one_of_run && job.catalog.look_at(asked)) return std::vector<SpreadCopy>();
        std::vector<SpreadCopy> found = spread_copies(all, named ? 1 : find_least_clock(job, all));
        std::erase_if(found, [&](const SpreadCopy& one) {
          return is_one_of_run && one.path.filename() != asked.filename();
        });
        if (found.empty() && job.config.is_local_only && asked == run) {
          if (const std::optional<std::string> name = find_copy_without_manifest(job, all))
            warn_of_lost_copy(job, rounds, *name, fmt::format("{} is missing", kManifestName));
        }
        return found;
      });
  for (const SpreadCopy& copy : copies) {
    const std::string damage = try_copy(job, rounds, copy, choice);
    if (damage.empty()) {
      open_for_rank(rounds, *choice.checkpoint);
      choice.is_named = is_one_of_run;
      return true;
    }
    if (rounds.rank() == 0) warn_of_lost_copy(job, rounds, copy.path.filename(), damage);
  }
  choice.clear();
  return false;
}

std::vector<FileSet> find_left_over(Job& job, Rounds& rounds, const Checkpoint& loaded) {
  if (!job.tier || !is_within(loaded.path(), job.tier->folder())) return {};
  const Path& run = job.config.checkpoint_dir;
  if (!rounds.decide(Nothing(), [&](const auto&) { return job.holds(run); })) return {};
  const auto choose = [&](const std::vector<SeenCopies>& all) {
    std::int64_t arrived = 0;
    for (const Listing& one : job.catalog.list(run)) arrived = std::max(arrived, one.moment.clock);
    std::map<std::int64_t, FileSet> by_clock;
    for (const SeenCopies& seen : all) {
      for (const SeenCopy& copy : seen.copies) {
        const bool is_wanted = copy.must_be_drained || copy.path == loaded.path();
        if (!is_wanted || copy.clock <= arrived || copy.clock > loaded.manifest().moment.clock)
          continue;
        by_clock[copy.clock] = {copy.path, copy.path.parent_path().filename()};
      }
    }
    std::vector<FileSet> copies;
    copies.reserve(by_clock.size());
    for (const auto& [clock, copy] : by_clock) copies.push_back(copy);
    return copies;
  };
  std::vector<FileSet> copies = rounds.decide(look_at_tier(*job.tier, std::nullopt), choose);
  if (copies.empty()) {
    const FileSet drained{loaded.path(), loaded.manifest().id};
    job.tier->note_committed(drained);
    job.tier->note_delivered(drained);
    job.tier->release(drained);
  }
  return copies;
}

}  // namespace shardkeep
