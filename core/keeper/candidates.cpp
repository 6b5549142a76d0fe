#include "keeper/candidates.h"

#include <algorithm>
#include <set>

#include "store/commit.h"

namespace shardkeep {

void to_json(Json& json, const Candidate& one) {
  json = Json::array(
      {one.path, one.lister, one.damage, one.id, one.created, one.sequence, one.obstacle});
}

void from_json(const Json& json, Candidate& one) {
  one = {json.at(0), json.at(1), json.at(2), json.at(3), json.at(4), json.at(5), json.at(6)};
}

namespace {

void check_same_path(const std::vector<Json>& asked) {
  const auto show = [](const Json& path) {
    return path.is_null() ? std::string("the newest") : path.get<std::string>();
  };
  for (int rank = 1; rank < std::ssize(asked); ++rank) {
    if (asked[rank].at("path") == asked[0].at("path")) continue;
    if (asked[rank].at("spelled") == asked[0].at("spelled")) continue;
    throw Error(SK_ERROR_RANKS, "rank 0 asks for {} but rank {} for {}; pass one path on all ranks",
                show(asked[0].at("path")), rank, show(asked[rank].at("path")));
  }
}

// One rank for each view of the directory.
Json choose_listers(const std::vector<Json>& asked) {
  check_same_path(asked);
  std::set<Json> views{nullptr, asked[0].at("view")};
  std::vector<int> listers{0};
  for (int rank = 1; rank < std::ssize(asked); ++rank) {
    if (views.insert(asked[rank].at("view")).second) listers.push_back(rank);
  }
  return listers;
}

Json look_at_directory(const Job& job, const Path& directory) {
  try {
    const std::optional<FileStatus> status = job.files.status(directory);
    return status ? Json::array({job.home.host, status->inode}) : Json();
  } catch (const Error&) {
    return nullptr;  // it cannot see it, and if rank 0 cannot, its listing says why
  }
}

// Candidates, or the reason why a path that was given has none.
Json list_own_candidates(Job& job, const std::optional<Path>& path, int rank) {
  std::vector<Listing> listings;
  try {
    listings = path ? job.catalog.resolve(*path) : job.catalog.list(job.config.checkpoint_dir);
  } catch (const Error& error) {
    if (error.code() == SK_ERROR_IO) throw;
    return error.what();
  }
  std::vector<Candidate> candidates;
  for (const Listing& listing : listings) {
    if (!listing.problem) {
      candidates.push_back({listing.path, rank, "", listing.id, listing.created, listing.sequence});
      try {
        complete_commit(job.files, listing);
      } catch (const Error& error) {
        candidates.back().obstacle = error.what();
      }
    } else if (listing.problem->code() == SK_ERROR_DAMAGED) {
      candidates.push_back({listing.path, rank, listing.problem->what()});
    } else {
      // It may be whole, and newer than the rest: going on without it could lose that work.
      throw listing.problem->within(listing.path.string());
    }
  }
  return candidates;
}

// Sequence numbers order the checkpoints of one directory. Between two, only the clocks can.
bool is_before(const Candidate& a, const Candidate& b) {
  return std::tuple(!a.damage.empty(), a.created, a.sequence) >
         std::tuple(!b.damage.empty(), b.created, b.sequence);
}

Json merge_candidates(const std::vector<Json>& lists) {
  std::vector<Candidate> merged;
  std::set<std::string> known;
  for (const Json& list : lists) {
    if (!list.is_array()) continue;
    const std::set<std::string> of_earlier_lists = known;
    auto place = merged.begin();
    for (const Candidate candidate : list) {
      const std::string key = Path(candidate.path).filename().string() + "/" + candidate.id;
      known.insert(key);
      if (of_earlier_lists.contains(key)) continue;
      while (place != merged.end() && !is_before(candidate, *place)) ++place;
      place = merged.insert(place, candidate) + 1;
    }
  }
  if (merged.empty() && lists[0].is_string()) {
    throw Error(SK_ERROR_ABSENT, "{}", lists[0].get<std::string>());
  }
  return merged;
}

}  // namespace

std::vector<Candidate> list_candidates(Job& job, Conversation& talk,
                                       const std::optional<Path>& path) {
  std::optional<Path> located;
  Json asked = {{"path", nullptr}, {"spelled", nullptr}};
  if (path) {
    located = job.home.locate(*path);
    asked = {{"path", located->string()}, {"spelled", job.home.spell(*path).string()}};
  }
  asked["view"] = look_at_directory(job, located.value_or(job.config.checkpoint_dir));
  const std::vector<int> listers = talk.decide(asked, choose_listers);
  const bool lists = std::binary_search(listers.begin(), listers.end(), talk.rank());
  return talk.decide(lists ? list_own_candidates(job, located, talk.rank()) : Json(),
                     merge_candidates);
}

}  // namespace shardkeep
