// What all of one keeper's requests share.
#pragma once

#include <mutex>
#include <optional>
#include <set>

#include "agent/bootstrap.h"
#include "config/config.h"
#include "ops/job/claims.h"
#include "ops/plans/file_plan.h"
#include "ops/plans/plan_cache.h"
#include "ops/plans/replicas.h"
#include "snapshot/data_output.h"
#include "snapshot/pool.h"
#include "snapshot/writer.h"
#include "store/catalog.h"
#include "store/lineage.h"
#include "strategy/dispatcher.h"
#include "tier/local_tier.h"

namespace shardkeep {

// Thread-safe once the keeper is made.
class Job {
 public:
  Job(std::shared_ptr<Store> kept_in, Config settings, int rank, int ranks)
      : store(std::move(kept_in)),
        files(store->files()),
        config(std::move(settings)),
        dispatcher(posix_file_system(), config, rank, ranks),
        catalog(files),
        lineage(files),
        pool(make_pool()),
        pinned_pool(make_pool()) {}

  const std::shared_ptr<Store> store;
  Files& files;  // the store's
  Config config;
  Dispatcher dispatcher;
  Catalog catalog;
  Lineage lineage;        // on rank 0
  int ranks_on_host = 1;  // which share its memory; set before a pool is used
  Pool pool;
  Pool pinned_pool;  // in its place, for a snapshot of which some is on a device

  RankPaths home;
  std::vector<std::uint32_t> hosts;  // by rank
  std::optional<LocalTier> tier;
  std::shared_ptr<Claims> claims;  // on rank 0

  // On rank 0: takes a run's directory for this job. Throws if a live one has it. What dead ones
  // left there is cleared at once if one has died with the claim, and otherwise before the first
  // save.
  void claim(const Path& directory, const Trainer& trainer, bool is_for_save = false);
  // As `home` does, but first throws if no store has such a path.
  Path locate(const Path& given) const {
    store->check_path(given);
    return home.locate(given);
  }
  bool holds(const Path& directory) const { return claims && claims->holds(directory); }

  // For a store that takes no bytes. A final fsync can take a minute on a busy disk that is sound.
  double write_patience_seconds() const { return std::max(config.timeout_seconds, 60.0); }

  // Whether that has not been said before.
  bool is_news(const std::string& topic) {
    const std::lock_guard lock(mutex_);
    return told_.insert(topic).second;
  }

  // On the trainer's thread: makes room there for these spreads of the state, or for its spans.
  void pin_for(const State& state, const std::set<std::uint32_t>& spreads);
  // A pool with no configured size goes by the memory that is left, and so needs none of this.
  void leave_room_for_kept(const State& state);

  // The checkpoint that this job last saved or loaded.
  std::optional<FileSet> latest() const {
    const std::lock_guard lock(mutex_);
    return latest_;
  }
  void set_latest(FileSet latest) {
    const std::lock_guard lock(mutex_);
    latest_ = std::move(latest);
  }

  // For loads: another job has saved over a checkpoint under this one's hooks. A job that saves
  // under one name claims no directory, so nothing else tells of it.
  bool has_met_a_save = false;

  // For the one save that writes to the store at a time, on every rank.
  KnownFiles frozen_files;
  KnownFiles local_frozen_files;  // likewise for the local tier
  // For the one save that runs at a time, on rank 0: the last request that drafted, and its target.
  std::pair<std::uint64_t, Path> last_drafted;
  // Likewise: what the last save has written, though it may have failed to commit.
  struct {
    Position position;
    Path path;
    std::string id;
  } last_saved;
  // Likewise, on every rank: what the last save has found.
  PlanCache plans;
  KnownHolders holders;
  FilePlan file_plan;
  CopyPattern copy_pattern;  // of the last save that this rank called beside others

 private:
  Pool make_pool() const;

  mutable std::mutex mutex_;
  std::optional<FileSet> latest_;
  std::set<Path> uncleared_;
  std::set<std::string> told_;
};

}  // namespace shardkeep
