#include "keeper/choice.h"

#include <algorithm>
#include <map>

#include "keeper/candidates.h"

namespace shardkeep {
namespace {

// For each rank, the lowest that sees the same files as it does.
using Copies = std::vector<int>;
constexpr int kNoCopy = -1;

void warn_of_foreign_checkpoints(Job& job, Conversation& talk) {
  const Path& directory = job.config.checkpoint_dir;
  Names foreign = job.files.list(directory);
  std::erase_if(foreign, [](const std::string& name) { return !is_numbered_name(name); });
  if (foreign.empty()) return;
  talk.trainer().log(SK_LOG_WARNING,
                     fmt::format("nothing was loaded: in {}, Shardkeep committed none of {}",
                                 directory.string(), list_names(foreign)));
}

// What tells this rank's copy from those on other disks. Null if it has none.
Json open_own_copy(Job& job, int rank, const Candidate& candidate, Choice& choice) {
  try {
    const std::optional<FileStatus> status = job.files.status(Path(candidate.path) / kManifestName);
    if (!status) return nullptr;
    choice.checkpoint = std::make_unique<Checkpoint>(job.files, candidate.path);
    if (choice.checkpoint->manifest().id != candidate.id) return nullptr;
    return Json::array({status->inode, status->changed_ns});
  } catch (const Error& error) {
    if (rank == candidate.lister && error.code() != SK_ERROR_DAMAGED) throw;
    return nullptr;
  }
}

Json tell_copies_apart(const std::vector<Json>& stamps) {
  std::map<Json, int> lowest{{nullptr, kNoCopy}};
  Copies copies;
  for (int rank = 0; rank < std::ssize(stamps); ++rank) {
    copies.push_back(lowest.try_emplace(stamps[rank], rank).first->second);
  }
  return copies;
}

// The ranks that see a copy share its files out.
Names check_share(Job& job, Conversation& talk, const Checkpoint& checkpoint,
                  const Copies& copies) {
  if (checkpoint.manifest().id == job.verified) return {};
  const auto mine = copies.begin() + talk.rank();
  const auto share = static_cast<int>(std::count(copies.begin(), mine, *mine));
  const auto shares = static_cast<int>(std::count(copies.begin(), copies.end(), *mine));
  Names problems = checkpoint.check_files(share, shares, [&] { talk.check(); });
  if (!job.config.verifies_hook_files) return problems;
  for (const std::string& problem :
       checkpoint.check_attachments(share, shares, [&] { talk.check(); })) {
    problems.push_back(problem +
                       " (a hook wrote it; if that was meant, set checkpoint.verify_hook_files to "
                       "false)");
  }
  return problems;
}

// What is wrong with each copy that is damaged.
using Damage = std::map<int, Names>;

Json collect_damage(const Copies& copies, const std::vector<Json>& reports) {
  Damage damage;
  for (std::size_t rank = 0; rank < reports.size(); ++rank) {
    for (const Json& problem : reports[rank]) damage[copies[rank]].push_back(problem);
  }
  return damage;
}

// Returns the damage if no copy is whole.
std::optional<std::string> try_candidate(Job& job, Conversation& talk, const Candidate& candidate,
                                         Choice& choice) {
  if (!candidate.damage.empty()) return candidate.damage;
  if (!candidate.obstacle.empty()) {
    talk.fail_for_all(Error(SK_ERROR_IO, "a crash left the hooks' files of {} out of place: {}",
                            candidate.path, candidate.obstacle));
  }
  const int rank = talk.rank();
  const Copies copies = talk.decide(open_own_copy(job, rank, candidate, choice), tell_copies_apart);
  const Damage damage = talk.decide(
      copies[rank] == kNoCopy ? Names() : check_share(job, talk, *choice.checkpoint, copies),
      [&](const auto& all) { return collect_damage(copies, all); });

  const auto is_whole = [&](int copy) { return copy != kNoCopy && !damage.contains(copy); };
  const auto source = std::find_if(copies.begin(), copies.end(), is_whole);
  if (source == copies.end()) {
    if (damage.empty()) return "it was removed or replaced while it was read";
    job.catalog.note_damaged(candidate.id);
    return list_names(damage.begin()->second, 4);
  }
  if (damage.contains(rank)) {
    talk.trainer().log(SK_LOG_WARNING,
                       fmt::format("rank {}'s copy of {} is damaged ({}); it reads rank {}'s", rank,
                                   candidate.path, list_names(damage.at(rank), 4), *source));
  } else if (rank == 0 && *source != 0) {
    talk.trainer().log(
        SK_LOG_WARNING,
        fmt::format("rank 0 cannot see {}, and reads it through rank {}", candidate.path, *source));
  }
  if (!is_whole(copies[rank])) {
    choice.remote = talk.files_of(*source);
    choice.checkpoint = std::make_unique<Checkpoint>(*choice.remote, candidate.path);
  } else if (rank == *source && !std::all_of(copies.begin(), copies.end(), is_whole)) {
    choice.server = talk.serve_files(job.files, {}, candidate.path);
  }
  if (choice.checkpoint->manifest().id != candidate.id) {
    throw Error(SK_ERROR_IO, "{} was replaced while it was read", candidate.path);
  }
  // Rank 0's directory does not know of it, and the next checkpoint there is to be the newer.
  if (rank == 0 && choice.remote) job.least_sequence = candidate.sequence + 1;
  return std::nullopt;
}

}  // namespace

Choice choose_checkpoint(Job& job, Conversation& talk, const std::optional<Path>& path) {
  const std::vector<Candidate> candidates = list_candidates(job, talk, path);
  if (candidates.empty()) {
    if (talk.rank() == 0) warn_of_foreign_checkpoints(job, talk);
    return {};
  }
  Names damaged;
  for (const Candidate& candidate : candidates) {
    Choice choice;
    if (const std::optional<std::string> damage = try_candidate(job, talk, candidate, choice)) {
      damaged.push_back(fmt::format("{} is damaged ({})", candidate.path, *damage));
      continue;
    }
    for (const std::string& passed : damaged) {
      talk.trainer().log(SK_LOG_WARNING, fmt::format("{}; passing over it for {}", passed,
                                                     Path(candidate.path).filename().string()));
    }
    const int saved_by = choice.checkpoint->manifest().ranks;
    choice.checkpoint->open(talk.rank() % saved_by, saved_by == talk.ranks());
    return choice;
  }
  const bool named = path && candidates[0].path == job.home.locate(*path);
  talk.fail_for_all(Error(SK_ERROR_DAMAGED, "{}{}",
                          named ? "" : "no checkpoint is whole: ", list_names(damaged, 4)));
}

}  // namespace shardkeep
