// What all of one keeper's requests share.
#pragma once

#include <mutex>
#include <optional>

#include "config/config.h"
#include "keeper/bootstrap.h"
#include "keeper/claims.h"
#include "keeper/plan_cache.h"
#include "store/catalog.h"
#include "store/pool.h"
#include "store/writer.h"
#include "strategy/dispatcher.h"

namespace shardkeep {

// Thread-safe once the keeper is made.
class Job {
 public:
  Job(FileSystem& files, Config settings, int rank, int ranks)
      : files(files),
        config(std::move(settings)),
        dispatcher(files, config, rank, ranks),
        catalog(files),
        pool(make_pool()),
        pinned_pool(make_pool()) {}

  FileSystem& files;
  Config config;
  Dispatcher dispatcher;
  Catalog catalog;
  int ranks_on_host = 1;  // which share its memory; set before a pool is used
  Pool pool;
  Pool pinned_pool;  // in its place, for a snapshot of which some is on a device

  Home home;
  std::shared_ptr<Claims> claims;  // on rank 0

  // On rank 0: takes a run's directory for this job, and clears what dead ones left there. Throws
  // if a live one has it.
  void claim(const Path& directory, const Trainer& trainer);

  // On the trainer's thread: makes room there for these spreads of the state, or for its spans.
  void pin_for(const State& state, const std::set<std::uint32_t>& spreads);

  // The checkpoint that this job last saved or loaded.
  std::optional<FileSet> latest() const {
    const std::lock_guard lock(mutex_);
    return latest_;
  }
  void set_latest(FileSet latest) {
    const std::lock_guard lock(mutex_);
    latest_ = std::move(latest);
  }

  // For the one save that runs at a time, on rank 0: the last request that drafted, and its target.
  std::pair<std::uint64_t, Path> last_drafted;
  // Likewise: where and what the last commit saved, and the least sequence number for the next.
  std::pair<Position, Path> last_committed;
  std::int64_t least_sequence = 0;
  // Likewise, on every rank: the last plan, and the digest and headers of the last shared files.
  PlanCache plans;
  std::pair<std::uint64_t, std::vector<std::string>> last_headers;
  // For the trainer's thread: the id of the checkpoint that `find` has just verified.
  std::string verified;

 private:
  Pool make_pool() const;

  mutable std::mutex mutex_;
  std::optional<FileSet> latest_;
};

}  // namespace shardkeep
