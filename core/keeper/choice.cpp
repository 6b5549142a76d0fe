#include "keeper/choice.h"

#include "store/commit.h"

namespace shardkeep {
namespace {

void check_same_path(const std::vector<Json>& asked) {
  const auto show = [](const Json& path) {
    return path.is_null() ? std::string("the newest") : path.get<std::string>();
  };
  for (int rank = 1; rank < std::ssize(asked); ++rank) {
    if (asked[rank] == asked[0]) continue;
    throw Error(SK_ERROR_RANKS, "rank 0 asks for {} but rank {} for {}; pass one path on all ranks",
                show(asked[0]), rank, show(asked[rank]));
  }
}

// Each is {path, id} or {path, damage}.
Json list_candidates(Job& job, const std::optional<Path>& path) {
  Json candidates = Json::array();
  for (const Listing& listing :
       path ? job.catalog.resolve(*path) : job.catalog.list(job.config.checkpoint_dir)) {
    Json& candidate = candidates.emplace_back(Json{{"path", listing.path.string()}});
    if (!listing.problem) {
      complete_commit(job.files, listing);
      candidate["id"] = listing.id;
    } else if (listing.problem->code() == SK_ERROR_DAMAGED) {
      candidate["damage"] = listing.problem->what();
    } else {
      // It may be whole, and newer than the rest: going on without it could lose that work.
      throw listing.problem->within(listing.path.string());
    }
  }
  return candidates;
}

// Starting afresh on rank 0's word would be wrong if it alone cannot see the checkpoints.
void check_none_is_seen(Job& job, Conversation& talk) {
  const Path& directory = job.config.checkpoint_dir;
  talk.decide(!job.catalog.list(directory).empty(), [&](const std::vector<Json>& all) {
    std::vector<int> seeing;
    for (int rank = 0; rank < std::ssize(all); ++rank) {
      if (all[rank].get<bool>()) seeing.push_back(rank);
    }
    if (seeing.empty()) return Json();
    throw Error(SK_ERROR_RANKS, "rank 0 sees no checkpoint in {}, but there are some for {}",
                directory.string(), list_ranks(seeing));
  });
  Names foreign = job.files.list(directory);
  std::erase_if(foreign, [](const std::string& name) { return !is_numbered_name(name); });
  if (foreign.empty()) return;
  talk.trainer().log(SK_LOG_WARNING,
                     fmt::format("nothing was loaded: in {}, Shardkeep committed none of {}",
                                 directory.string(), list_names(foreign)));
}

Json judge_candidate(const Path& path, const std::vector<Json>& reports) {
  std::vector<int> blind;
  Names damage;
  for (int rank = 0; rank < std::ssize(reports); ++rank) {
    if (reports[rank].is_null()) {
      blind.push_back(rank);
    } else {
      for (const Json& problem : reports[rank]) damage.push_back(problem);
    }
  }
  if (blind.empty()) return damage.empty() ? Json() : Json(list_names(damage, 4));
  throw Error(SK_ERROR_RANKS, "{} cannot see {} as rank 0 does; all ranks must share it",
              list_ranks(blind), path.string());
}

// The ranks share the files out. Returns the damage, or null.
Json verify_together(Job& job, Conversation& talk, const Json& candidate,
                     std::unique_ptr<Checkpoint>& checkpoint) {
  const Path path = candidate.at("path").get<std::string>();
  Json report;
  if (job.files.status(path / kManifestName)) {
    checkpoint = std::make_unique<Checkpoint>(job.files, path);
    if (checkpoint->manifest().id == candidate.at("id").get<std::string>()) {
      report = checkpoint->manifest().id == job.verified
                   ? Names()
                   : checkpoint->check_files(talk.rank(), talk.ranks(), [&] { talk.check(); });
    }
  }
  return talk.decide(report, [&](const auto& all) { return judge_candidate(path, all); });
}

}  // namespace

std::unique_ptr<Checkpoint> choose_checkpoint(Job& job, Conversation& talk,
                                              const std::optional<Path>& path) {
  const Json candidates = talk.decide(path ? Json(path->string()) : Json(), [&](const auto& all) {
    check_same_path(all);
    return list_candidates(job, path);
  });
  if (candidates.empty()) {
    check_none_is_seen(job, talk);
    return nullptr;
  }

  Names damaged;
  for (const Json& candidate : candidates) {
    std::unique_ptr<Checkpoint> checkpoint;
    const Json damage = candidate.contains("damage")
                            ? candidate.at("damage")
                            : verify_together(job, talk, candidate, checkpoint);
    if (!damage.is_null()) {
      if (candidate.contains("id")) job.catalog.note_damaged(candidate.at("id"));
      damaged.push_back(fmt::format("{} is damaged ({})", candidate.at("path").get<std::string>(),
                                    damage.get<std::string>()));
      continue;
    }
    for (const std::string& passed : damaged) {
      talk.trainer().log(SK_LOG_WARNING, fmt::format("{}; passing over it for {}", passed,
                                                     checkpoint->path().filename().string()));
    }
    const int saved_by = checkpoint->manifest().ranks;
    checkpoint->open(talk.rank() % saved_by, saved_by == talk.ranks());
    return checkpoint;
  }
  const bool named = path && candidates[0].at("path") == path->string();
  talk.fail_for_all(Error(SK_ERROR_DAMAGED, "{}{}",
                          named ? "" : "no checkpoint is whole: ", list_names(damaged, 4)));
}

}  // namespace shardkeep
