#include "ops/load/candidates.h"

#include "io/url.h"

#include <algorithm>

namespace shardkeep {

namespace {

// A host, and the inode that it finds. None if it cannot see the directory.
using DirectoryView = std::optional<std::pair<int, std::uint64_t>>;

struct AskedPath {
  std::optional<Path> located;
  std::optional<Path> spelled;
  DirectoryView view;
  SHARDKEEP_FIELDS(located, spelled, view)
};

void check_same_path(const std::vector<AskedPath>& asked) {
  const auto show = [](const AskedPath& one) {
    return one.located.value_or("the newest").string();
  };
  for (int rank = 1; rank < std::ssize(asked); ++rank) {
    if (asked[rank].located == asked[0].located || asked[rank].spelled == asked[0].spelled)
      continue;
    throw Error(SK_ERROR_RANKS, "rank 0 asks for {} but rank {} for {}; pass one path on all ranks",
                show(asked[0]), rank, show(asked[rank]));
  }
}

// One rank for each view of the directory.
std::vector<int> choose_listers(const std::vector<AskedPath>& asked) {
  check_same_path(asked);
  std::set<DirectoryView> views{std::nullopt, asked[0].view};
  std::vector<int> listers{0};
  for (int rank = 1; rank < std::ssize(asked); ++rank) {
    if (views.insert(asked[rank].view).second) listers.push_back(rank);
  }
  return listers;
}

DirectoryView look_at_directory(const Job& job, const Path& directory) {
  if (is_url(directory)) return std::nullopt;  // all hosts see the same
  try {
    const std::optional<FileStatus> status = job.files.status(directory);
    return status ? DirectoryView({job.home.host, status->inode}) : std::nullopt;
  } catch (const Error&) {
    return std::nullopt;  // if rank 0 cannot see it, its listing says why
  }
}

std::string identity_of(const Path& path, const std::string& id) {
  return path.filename().string() + "/" + id;
}

std::string find_obstacle(Store& store, const Listing& listing) {
  try {
    store.complete(listing);
    return "";
  } catch (const Error& error) {
    return error.what();
  }
}

std::optional<Candidate> choose_offer(const std::vector<CandidateOffer>& offers) {
  const auto rank = [](const Candidate& one) { return std::pair(!one.damage.empty(), one.clock); };
  std::optional<Candidate> best;
  for (const auto& [candidate, absence] : offers) {
    if (candidate && (!best || rank(*candidate) > rank(*best))) best = candidate;
  }
  const std::optional<std::string>& absence = offers[0].absence;
  if (!best && absence) throw Error(SK_ERROR_ABSENT, "{}", *absence);
  return best;
}

}  // namespace

Candidates::Candidates(Job& job, Rounds& rounds, const std::optional<Path>& path)
    : job_(job), rounds_(rounds) {
  AskedPath asked;
  if (path) {
    located_ = job.home.locate(*path);
    asked = {located_, job.home.spell(*path)};
  }
  asked.view = look_at_directory(job, located_.value_or(job.config.checkpoint_dir));
  const std::vector<int> listers = rounds.decide(asked, choose_listers);
  if (!std::binary_search(listers.begin(), listers.end(), rounds.rank())) return;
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
  std::optional<Candidate> chosen = rounds_.decide(offer(), choose_offer);
  if (chosen) tried_.insert(identity_of(chosen->path, chosen->id));
  return chosen;
}

CandidateOffer Candidates::offer() {
  for (; offered_ < listings_.size(); ++offered_) {
    const Listing& listing = listings_[offered_];
    if (tried_.contains(identity_of(listing.path, listing.id))) continue;
    return {Candidate{listing.path, rounds_.rank(), listing.problem ? listing.problem->what() : "",
                      listing.id, listing.moment.clock,
                      listing.problem ? "" : find_obstacle(*job_.store, listing),
                      listing.path == located_}};
  }
  return {.absence = tried_.empty() ? absence_ : std::nullopt};
}

}  // namespace shardkeep
