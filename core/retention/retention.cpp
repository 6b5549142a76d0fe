#include "retention/retention.h"

#include <algorithm>
#include <map>
#include <optional>
#include <set>
#include <vector>

#include "io/url.h"
#include "reading/checkpoint.h"

namespace shardkeep {
namespace {

struct Prunable {
  Listing listing;
  bool is_damaged = false;
  bool is_in_doubt = false;
  bool stays = false;
};

// Newest first.
std::vector<Prunable> list_prunable(Files& files, Catalog& catalog, const Path& directory,
                                    const Ancestry& ancestry) {
  std::vector<Prunable> all;
  const ListOptions list_options{
      .finds_lost_manifests = false, .finds_bundles = false, .checks_whole_manifests = true};
  for (Listing& listing : catalog.list(directory, list_options)) {
    if (listing.problem || !is_numbered_name(listing.path.filename().string()) ||
        !(is_url(directory) || is_real_directory(files.status(listing.path)))) {
      continue;
    }
    const bool is_damaged = catalog.is_known_damaged(listing.id);
    const bool is_in_doubt = !ancestry.has(listing.moment);
    all.push_back({std::move(listing), is_damaged, is_in_doubt});
  }
  return all;
}

void keep_newest(std::vector<Prunable>& all, const std::set<Path>& named, std::int64_t count) {
  std::int64_t kept = std::ssize(named);
  bool has_newest = false;
  for (Prunable& one : all) {
    if (named.contains(one.listing.path)) {
      one.stays = true;
    } else if (kept < count || !has_newest) {
      one.stays = true;
      if (!one.is_damaged) ++kept;
    }
    has_newest = has_newest || !one.is_damaged;
  }
}

void keep_previous(std::vector<Prunable>& all, const Path& saved) {
  const auto previous = std::ranges::find_if(
      all, [&](const Prunable& one) { return one.listing.path != saved && !one.is_damaged; });
  if (previous != all.end()) previous->stays = true;
}

void keep_best(std::vector<Prunable>& all, const Retention& retention) {
  std::multimap<double, Prunable*> ranked;  // equal keys stay in the order of their insertion
  for (auto one = all.rbegin(); one != all.rend(); ++one) {
    const auto metric = one->listing.metrics.find(retention.metric);
    if (one->is_damaged || metric == one->listing.metrics.end()) continue;
    ranked.emplace(retention.higher_is_better ? -metric->second : metric->second, &*one);
  }
  std::int64_t kept = 0;
  for (const auto& [score, one] : ranked) {
    if (kept++ < retention.best) one->stays = true;
  }
}

// Going by the order of their commits, no later save can displace one.
void keep_milestones(std::vector<Prunable>& all, std::int64_t every_steps) {
  std::map<std::int64_t, std::int64_t> lowest;
  for (const bool damaged : {false, true}) {
    for (auto one = all.rbegin(); one != all.rend(); ++one) {
      const std::int64_t step = one->listing.step;
      if (one->is_damaged != damaged || step < every_steps) continue;
      const auto [entry, is_first] = lowest.emplace(step / every_steps, step);
      if (!is_first && (damaged || step >= entry->second)) continue;
      entry->second = step;
      one->stays = true;
    }
  }
}

// A copy that was still on its way in looks damaged, or did when a load passed over it. One that
// still does is not needed if it `is_redone`: this job has resumed the one that saved it, and has
// got as far.
bool may_be_a_copy(Files& files, const Path& path, bool is_redone) {
  return !is_redone || Checkpoint(files, path).verify().empty();
}

}  // namespace

void prune(Store& store, Catalog& catalog, const Path& saved, const Ancestry& ancestry,
           const Retention& retention, const std::function<void(const Listing&)>& on_doubt) {
  if (retention.newest <= 0 && retention.best <= 0 && retention.every_steps <= 0) return;
  if (!is_numbered_name(saved.filename().string())) return;
  Files& files = store.files();
  std::set<Path> named{saved};
  if (const Path& spared = retention.spared; spared.parent_path() == saved.parent_path() &&
                                             is_numbered_name(spared.filename().string()) &&
                                             files.status(spared)) {
    named.insert(spared);
  }
  std::vector<Prunable> all = list_prunable(files, catalog, saved.parent_path(), ancestry);
  std::erase_if(all, [&](const Prunable& one) {
    if (!one.is_in_doubt || one.is_damaged) return false;
    named.erase(one.listing.path);
    if (on_doubt) on_doubt(one.listing);
    return true;
  });
  keep_newest(all, named, retention.newest);
  if (retention.keeps_previous) keep_previous(all, saved);
  keep_best(all, retention);
  if (retention.every_steps > 0) keep_milestones(all, retention.every_steps);

  const auto own = std::ranges::find(all, saved, [](const auto& one) { return one.listing.path; });
  const auto is_redone = [&](const Listing& other) {
    return ancestry.clocks().contains(other.moment.job) && own != all.end() &&
           other.step <= own->listing.step;
  };
  FirstFailure failure;
  for (const Prunable& one : all) {
    if (one.stays) continue;
    failure.attempt([&] {
      if (one.is_in_doubt && may_be_a_copy(files, one.listing.path, is_redone(one.listing))) {
        return catalog.forget_damage(one.listing.id);
      }
      store.remove(one.listing, retention.takes_foreign_files);
    });
  }
  failure.raise();
}

}  // namespace shardkeep
