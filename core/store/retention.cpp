#include "store/retention.h"

#include <algorithm>
#include <map>
#include <optional>
#include <set>
#include <vector>

#include "store/attachments.h"
#include "store/commit.h"
#include "store/file_check.h"
#include "store/scratch.h"

namespace shardkeep {
namespace {

struct Prunable {
  Listing listing;
  bool is_damaged = false;
  bool stays = false;
};

// Newest first.
std::vector<Prunable> list_prunable(FileSystem& files, Catalog& catalog, const Path& directory) {
  std::vector<Prunable> all;
  for (Listing& listing : catalog.list(directory)) {
    if (listing.problem || !is_numbered_name(listing.path.filename().string()) ||
        !is_real_directory(files.status(listing.path))) {
      continue;
    }
    const bool is_damaged = catalog.is_known_damaged(listing.id);
    all.push_back({std::move(listing), is_damaged});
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

// Whether the directory has more than the checkpoint, once what dead saves left there is cleared.
bool is_shared(FileSystem& files, const Path& checkpoint) {
  const Manifest manifest = read_manifest(files, checkpoint);
  if (!has_foreign_files(files, checkpoint, manifest)) return false;
  clear_abandoned(files, checkpoint);
  {
    const CommitLock lock(files, checkpoint);
    settle(files, checkpoint);
  }
  return has_foreign_files(files, checkpoint, manifest);
}

void remove_checkpoint(FileSystem& files, const Listing& listing, bool takes_foreign_files) {
  const Path& path = listing.path;
  if (takes_foreign_files || !is_shared(files, path)) return discard_directory(files, path);
  {
    const CommitLock lock(files, path);
    if (read_manifest(files, path).id != listing.id) return;  // another job has saved over it
    files.rename(path / kManifestName, path / kTombstoneName);
    settle(files, path);
  }
  remove_if_empty(files, path);
}

}  // namespace

void prune(FileSystem& files, Catalog& catalog, const Path& saved, const Retention& retention) {
  if (retention.newest <= 0 && retention.best <= 0 && retention.every_steps <= 0) return;
  if (!is_numbered_name(saved.filename().string())) return;
  std::set<Path> named{saved};
  if (const Path& spared = retention.spared; spared.parent_path() == saved.parent_path() &&
                                             is_numbered_name(spared.filename().string()) &&
                                             files.status(spared)) {
    named.insert(spared);
  }
  std::vector<Prunable> all = list_prunable(files, catalog, saved.parent_path());
  keep_newest(all, named, retention.newest);
  keep_best(all, retention);
  if (retention.every_steps > 0) keep_milestones(all, retention.every_steps);

  FirstFailure failure;
  for (const Prunable& one : all) {
    if (one.stays) continue;
    failure.attempt([&] { remove_checkpoint(files, one.listing, retention.takes_foreign_files); });
  }
  failure.raise();
}

}  // namespace shardkeep
