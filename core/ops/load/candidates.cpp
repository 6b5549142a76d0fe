#include "ops/load/candidates.h"

#include <algorithm>
#include <thread>

#include "store/commit.h"

namespace shardkeep {

void to_json(Json& json, const Candidate& one) {
  json = Json::array(
      {one.path, one.lister, one.damage, one.id, one.clock, one.obstacle, one.is_named});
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

std::string identity_of(const Path& path, const std::string& id) {
  return path.filename().string() + "/" + id;
}

// A reader that may not write there can still wait for a live job to finish its own commit.
std::string find_obstacle(FileSystem& files, const Listing& listing) {
  constexpr std::chrono::milliseconds kPause{10};
  constexpr std::chrono::seconds kPatience{5};
  try {
    complete_commit(files, listing);
    return "";
  } catch (const Error& error) {
    const Path pending = listing.path / pending_name(listing.id);
    const auto deadline = std::chrono::steady_clock::now() + kPatience;
    while (files.status(pending) && files.status(listing.path / kCommitLockName) &&
           std::chrono::steady_clock::now() < deadline) {
      std::this_thread::sleep_for(kPause);
    }
    return files.status(pending) ? error.what() : "";
  }
}

Json choose_offer(const std::vector<Json>& offers) {
  const auto rank = [](const Candidate& one) { return std::pair(!one.damage.empty(), one.clock); };
  Json best;
  for (const Json& offer : offers) {
    if (offer.is_array() &&
        (best.is_null() || rank(offer.get<Candidate>()) > rank(best.get<Candidate>())))
      best = offer;
  }
  if (best.is_null() && offers[0].is_string()) {
    throw Error(SK_ERROR_ABSENT, "{}", offers[0].get<std::string>());
  }
  return best;
}

}  // namespace

Candidates::Candidates(Job& job, Conversation& conversation, const std::optional<Path>& path)
    : job_(job), conversation_(conversation) {
  Json asked = {{"path", nullptr}, {"spelled", nullptr}};
  if (path) {
    located_ = job.home.locate(*path);
    asked = {{"path", located_->string()}, {"spelled", job.home.spell(*path).string()}};
  }
  asked["view"] = look_at_directory(job, located_.value_or(job.config.checkpoint_dir));
  const std::vector<int> listers = conversation.decide(asked, choose_listers);
  if (!std::binary_search(listers.begin(), listers.end(), conversation.rank())) return;
  try {
    listings_ =
        located_ ? job.catalog.resolve(*located_) : job.catalog.list(job.config.checkpoint_dir);
  } catch (const Error& error) {
    if (error.code() == SK_ERROR_IO) throw;
    absence_ = error.what();
  }
  for (const Listing& listing : listings_) {
    if (!listing.problem || listing.problem->code() == SK_ERROR_DAMAGED) continue;
    // It may be whole, and newer than the rest: going on without it could lose that work.
    throw listing.problem->within(listing.path.string());
  }
}

std::optional<Candidate> Candidates::next() {
  const Json chosen = conversation_.decide(offer(), choose_offer);
  if (chosen.is_null()) return std::nullopt;
  const Candidate candidate = chosen;
  tried_.insert(identity_of(candidate.path, candidate.id));
  return candidate;
}

// A candidate, the reason why there has been none, or null.
Json Candidates::offer() {
  for (; offered_ < listings_.size(); ++offered_) {
    const Listing& listing = listings_[offered_];
    if (tried_.contains(identity_of(listing.path, listing.id))) continue;
    return Candidate{listing.path,
                     conversation_.rank(),
                     listing.problem ? listing.problem->what() : "",
                     listing.id,
                     listing.moment.clock,
                     listing.problem ? "" : find_obstacle(job_.files, listing),
                     listing.path == located_};
  }
  return absence_ && tried_.empty() ? Json(*absence_) : Json();
}

}  // namespace shardkeep
