#include "ops/load/choice.h"

#include <algorithm>
#include <future>
#include <map>

#include "io/url.h"
#include "ops/load/candidates.h"
#include "ops/load/local_copy.h"

namespace shardkeep {
namespace {

// For each rank, the lowest that sees the same files as it does.
using Copies = std::vector<int>;
constexpr int kNoCopy = -1;

struct OwnCopy {
  std::optional<std::uint64_t> stamp;  // tells it from those on other disks; none if there is none
  std::string damage;                  // of its manifest
  SHARDKEEP_FIELDS(stamp, damage)
};

struct AllCopies {
  Copies copies;
  std::string damage;
  SHARDKEEP_FIELDS(copies, damage)
};

// What reading by range has found, by the stamp of the very objects that were read. It is the
// process's, since a framework tries again with a new keeper.
class KnownDamage {
 public:
  void add(std::uint64_t stamp, const std::string& damage) {
    const std::lock_guard lock(mutex_);
    by_stamp_[stamp] = damage;
  }
  std::optional<std::string> find(std::uint64_t stamp) {
    const std::lock_guard lock(mutex_);
    return by_stamp_.contains(stamp) ? std::optional(by_stamp_.at(stamp)) : std::nullopt;
  }

 private:
  std::mutex mutex_;
  std::map<std::uint64_t, std::string> by_stamp_;
};

KnownDamage& known_damage() {
  static auto* const all = new KnownDamage;  // a keeper may outlive the statics
  return *all;
}

void warn_of_foreign_checkpoints(Job& job, Rounds& rounds) {
  const Path& directory = job.config.checkpoint_dir;
  Names foreign = job.files.list(directory);
  std::erase_if(foreign, [](const std::string& name) { return !is_numbered_name(name); });
  if (foreign.empty()) return;
  rounds.trainer().log(SK_LOG_WARNING,
                       fmt::format("nothing was loaded: in {}, Shardkeep committed none of {}. If "
                                   "another tool wrote them, convert one with `shardkeep import`",
                                   directory.string(), list_names(foreign)));
}

// A path in a bucket is mostly a checkpoint's, so each rank opens it while rank 0 finds that out.
class EarlyHold {
 public:
  EarlyHold(Job& job, const std::optional<Path>& path) {
    // A later attempt takes a lease, which is for the rank that lists.
    if (!path || !is_url(*path) || has_been_overtaken()) return;
    held_ = std::async(std::launch::async, [&store = *job.store, located = job.home.locate(*path)] {
      std::unique_ptr<Checkpoint> checkpoint;
      FirstFailure is_told_by_the_next_look;
      is_told_by_the_next_look.attempt([&] { checkpoint = Checkpoint::hold(store, located); });
      return checkpoint;
    });
  }

  // Null unless it is that one.
  std::unique_ptr<Checkpoint> take(const Candidate& candidate) {
    if (!held_.valid() || !candidate.is_named) return nullptr;
    std::unique_ptr<Checkpoint> checkpoint = held_.get();
    return checkpoint && checkpoint->manifest().id == candidate.id ? std::move(checkpoint)
                                                                   : nullptr;
  }

 private:
  std::future<std::unique_ptr<Checkpoint>> held_;
};

OwnCopy open_own_copy(Job& job, int rank, const Candidate& candidate, Choice& choice) {
  const bool is_lister = rank == candidate.lister;
  try {
    // Nobody prunes a run that this job holds.
    const bool anchors = is_lister && !job.holds(Path(candidate.path).parent_path());
    // A job that has been quicker than one attempt would be quicker than the next.
    const auto extent =
        has_been_overtaken() ? Checkpoint::Extent::kAll : Checkpoint::Extent::kAsNeeded;
    if (!choice.checkpoint)
      choice.checkpoint = Checkpoint::hold(*job.store, candidate.path, anchors, extent);
    if (choice.checkpoint->manifest().id != candidate.id) throw taken_away(candidate.path);
    return {choice.checkpoint->stamp()};
  } catch (const Error& error) {
    if (!is_lister && !is_url(candidate.path)) return {};
    if (error.code() != SK_ERROR_DAMAGED) throw;
    return {.damage = error.what()};
  }
}

AllCopies tell_copies_apart(const std::vector<OwnCopy>& seen) {
  std::map<std::optional<std::uint64_t>, int> lowest{{std::nullopt, kNoCopy}};
  AllCopies all;
  for (int rank = 0; rank < std::ssize(seen); ++rank) {
    if (!seen[rank].damage.empty()) all.damage = seen[rank].damage;
    all.copies.push_back(lowest.try_emplace(seen[rank].stamp, rank).first->second);
  }
  return all;
}

// The ranks that see a copy share its files out.
Names check_own_share(Job& job, Rounds& rounds, Checkpoint& checkpoint, const Copies& copies) {
  if (checkpoint.is_read_by_range()) {
    if (copies[rounds.rank()] != rounds.rank()) return {};
    if (auto damage = known_damage().find(checkpoint.stamp())) return {std::move(*damage)};
    return checkpoint.check_sizes(job.config.verifies_hook_files);
  }
  const auto mine = copies.begin() + rounds.rank();
  const auto share = static_cast<int>(std::count(copies.begin(), mine, *mine));
  const auto shares = static_cast<int>(std::count(copies.begin(), copies.end(), *mine));
  ProgressBar bar(job.config.shows_progress && rounds.rank() == 0);
  const std::string label = "verifying " + checkpoint.path().filename().string();
  WorkDone work{.of = checkpoint.manifest().all_bytes()};
  const auto on_chunk = [&](std::uint64_t bytes) {
    rounds.check();
    work.bytes += bytes * shares;  // the other ranks get about as far
    bar.show(label, work);
  };
  Names problems = checkpoint.check_files(share, shares, on_chunk);
  if (!job.config.verifies_hook_files) return problems;
  for (const std::string& problem : checkpoint.check_attachments(share, shares, on_chunk)) {
    problems.push_back(
        problem + " (if you changed it on purpose, set checkpoint.verify_hook_files to false)");
  }
  return problems;
}

// What is wrong with each copy that is damaged.
using Damage = std::map<int, Names>;

Damage collect_damage(const Copies& copies, const std::vector<Names>& reports) {
  Damage damage;
  for (std::size_t rank = 0; rank < reports.size(); ++rank) {
    for (const std::string& problem : reports[rank]) damage[copies[rank]].push_back(problem);
  }
  return damage;
}

// Returns the damage if no copy is whole.
std::optional<std::string> try_candidate(Job& job, Rounds& rounds, const Candidate& candidate,
                                         Choice& choice) {
  if (!candidate.damage.empty()) return candidate.damage;
  if (!candidate.obstacle.empty()) {
    rounds.fail_for_all(Error(SK_ERROR_IO,
                              "a crash left some files of {} out of place: {}. Load it once from a "
                              "job that may write there",
                              candidate.path, candidate.obstacle));
  }
  const int rank = rounds.rank();
  const AllCopies held = decide_unless_taken_away(
      rounds, candidate.path, [&] { return open_own_copy(job, rank, candidate, choice); },
      tell_copies_apart);
  const Copies& copies = held.copies;
  const auto check = [&] {
    // A rank without a copy may only have come too late for it.
    if (rank == candidate.lister && std::ranges::count(copies, kNoCopy) > 0 &&
        !find_commit(job.files, candidate.path, candidate.id)) {
      throw taken_away(candidate.path);
    }
    if (copies[rank] == kNoCopy) return Names();
    // Other ranks may come to read through this one.
    if (copies[rank] == rank && std::ranges::count(copies, rank) < rounds.ranks())
      choice.checkpoint->hold_all();
    return check_own_share(job, rounds, *choice.checkpoint, copies);
  };
  const Damage damage = decide_unless_taken_away(
      rounds, candidate.path, check, [&](const auto& all) { return collect_damage(copies, all); });

  const auto is_whole = [&](int copy) { return copy != kNoCopy && !damage.contains(copy); };
  const auto source = std::find_if(copies.begin(), copies.end(), is_whole);
  // A bucket has one copy, which ranks see differently only while somebody changes it.
  if (source == copies.end() ||
      (is_url(candidate.path) && !std::ranges::all_of(copies, is_whole))) {
    job.catalog.note_damaged(candidate.id);
    return damage.empty() ? held.damage : list_names(damage.begin()->second, 4);
  }
  if (damage.contains(rank)) {
    rounds.trainer().log(
        SK_LOG_WARNING, fmt::format("rank {}'s copy of {} is damaged ({}); it reads rank {}'s. "
                                    "Check the disk that the damaged one is on",
                                    rank, candidate.path, list_names(damage.at(rank), 4), *source));
  } else if (rank == 0 && *source != 0) {
    rounds.trainer().log(
        SK_LOG_WARNING,
        fmt::format("rank 0 cannot see {}, and reads it through rank {}. No action is needed",
                    candidate.path, *source));
  }
  if (!is_whole(copies[rank])) {
    choice.checkpoint.reset();
    choice.remote = rounds.files_of(*source);
  } else if (rank == *source && !std::all_of(copies.begin(), copies.end(), is_whole)) {
    choice.server = rounds.serve_files(choice.checkpoint->files(), {}, candidate.path);
  }
  return std::nullopt;
}

void open_choice(const Rounds& rounds, const Candidate& candidate, Choice& choice) {
  if (choice.remote)
    choice.checkpoint = std::make_unique<Checkpoint>(*choice.remote, candidate.path);
  open_for_rank(rounds, *choice.checkpoint);
  choice.is_named = candidate.is_named;
}

std::string damage_in(const std::function<void()>& work) {
  try {
    work();
    return "";
  } catch (const Error& error) {
    if (error.code() != SK_ERROR_DAMAGED) throw;
    return error.what();
  }
}

std::string first_of(const Names& damage) {
  const auto first = std::ranges::find_if_not(damage, &std::string::empty);
  return first != damage.end() ? *first : "";
}

}  // namespace

void Choice::clear() {
  server.reset();
  checkpoint.reset();
  remote.reset();
}

void open_for_rank(const Rounds& rounds, Checkpoint& checkpoint) {
  const int saved_by = checkpoint.manifest().ranks;
  checkpoint.open(rounds.rank() % saved_by, saved_by == rounds.ranks(),
                  Checkpoint::Extent::kAsNeeded);
}

std::string find_first_damage(Rounds& rounds, const std::function<void()>& work) {
  return rounds.decide(damage_in(work), first_of);
}

void read_on_all(Rounds& rounds, const Choice& choice, const Path& path,
                 const std::function<void()>& work) {
  const auto attempt = [&] {
    if (choice.checkpoint && choice.checkpoint->is_read_by_range()) return damage_in(work);
    work();
    return std::string();
  };
  const std::string damage = decide_unless_taken_away(rounds, path, attempt, first_of);
  if (damage.empty()) return;
  known_damage().add(choice.checkpoint->stamp(), damage);
  throw taken_away(path);
}

void choose_checkpoint(Job& job, Rounds& rounds, const std::optional<Path>& path, Choice& choice) {
  choice.clear();
  if (job.tier && choose_local_copy(job, rounds, path, choice)) return;
  EarlyHold early(job, path);
  Candidates candidates(job, rounds, path);
  Names damaged;
  bool is_named = false;
  while (const std::optional<Candidate> candidate = candidates.next()) {
    is_named = candidate->is_named;
    choice.checkpoint = early.take(*candidate);
    if (const std::optional<std::string> damage = try_candidate(job, rounds, *candidate, choice)) {
      damaged.push_back(fmt::format("{} is damaged ({})", candidate->path, *damage));
      choice.clear();
      continue;
    }
    read_on_all(rounds, choice, candidate->path, [&] { open_choice(rounds, *candidate, choice); });

    const Path taken = candidate->path;
    for (const std::string& passed : damaged) {
      rounds.trainer().log(SK_LOG_WARNING,
                           fmt::format("{}; passing over it for {}. Copy it elsewhere if you want "
                                       "to mend it, since this job may save over it",
                                       passed, taken.filename().string()));
    }
    const auto doubt = explain_doubt(taken, choice.checkpoint->manifest(), candidates.listings());
    if (doubt) rounds.trainer().log(SK_LOG_WARNING, *doubt);
    return;
  }
  if (!damaged.empty()) {
    rounds.fail_for_all(Error(SK_ERROR_DAMAGED, "{}{}. Copy it again, or load another",
                              is_named ? "" : "no checkpoint is whole: ", list_names(damaged, 4)));
  }
  if (rounds.rank() == 0) warn_of_foreign_checkpoints(job, rounds);
}

}  // namespace shardkeep
