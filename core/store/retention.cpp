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

bool has_name(const Names& sorted, const char* name) {
  return std::binary_search(sorted.begin(), sorted.end(), name);
}

void remove_if_empty(FileSystem& files, const Path& directory) {
  if (files.list(directory).empty()) files.remove(directory);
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

bool is_unsettled(Catalog& catalog, const Path& directory, const Names& names) {
  if (has_name(names, kTombstoneName)) return true;
  if (!has_name(names, kManifestName)) return false;
  const std::optional<Listing> listing = catalog.look_at(directory);
  if (listing && listing->problem && listing->problem->code() == SK_ERROR_IO) {
    throw Error(*listing->problem);
  }
  if (!listing || listing->problem) return false;
  return std::any_of(names.begin(), names.end(), [&](const std::string& name) {
    return is_pending_name(name) ||
           (is_data_file_name(name) && name.find(listing->id) == std::string::npos);
  });
}

void clear_directory(FileSystem& files, Catalog& catalog, const Path& directory,
                     bool trust_no_locks) {
  clear_abandoned(files, directory, trust_no_locks);
  const Names names = files.list(directory);
  // A lock that is still there is held by a live job, which settles the directory itself.
  if (has_name(names, kCommitLockName) && files.status(directory / kCommitLockName)) return;
  if (!is_unsettled(catalog, directory, names)) return;
  const bool was_pruned = files.status(directory / kTombstoneName).value_or(FileStatus()).size > 0;
  {
    const CommitLock lock(files, directory);
    settle(files, directory);
  }
  if (was_pruned) remove_if_empty(files, directory);
}

// Other directories that we may not read, such as lost+found, are not ours.
bool may_be_ours(FileSystem& files, const Path& directory) {
  const std::string name = directory.filename();
  if (is_reserved_name(name)) return false;
  if (is_numbered_name(name)) return is_real_directory(files.status(directory));
  try {
    return is_real_directory(files.status(directory)) && !files.list(directory).empty();
  } catch (const Error&) {
    return false;
  }
}

// Goes on after a failure, so that one stubborn directory does not let the disk fill up.
class FirstFailure {
 public:
  template <typename Action>
  void attempt(const Action& action) {
    try {
      action();
    } catch (const Error& error) {
      if (!failure_) failure_ = error;
    }
  }

  void raise() const {
    if (failure_) throw Error(*failure_);
  }

 private:
  std::optional<Error> failure_;
};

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

void clear_leftovers(FileSystem& files, Catalog& catalog, const Path& run, bool trust_no_locks) {
  FirstFailure failure;
  failure.attempt([&] { clear_directory(files, catalog, run, trust_no_locks); });
  for (const std::string& name : files.list(run)) {
    failure.attempt([&] {
      if (may_be_ours(files, run / name))
        clear_directory(files, catalog, run / name, trust_no_locks);
    });
  }
  failure.raise();
}

}  // namespace shardkeep
