// The run directories that a job holds. Rank 0 has them, and a thread that keeps them current.
#pragma once

#include <condition_variable>
#include <list>
#include <memory>
#include <mutex>
#include <thread>

#include "coordinator/coordinator_thread.h"
#include "store/claim.h"

namespace shardkeep {

// Thread-safe.
class Claims {
 public:
  explicit Claims(std::shared_ptr<const CoordinatorThread> coordinator)
      : coordinator_(std::move(coordinator)) {}
  ~Claims();
  Claims(const Claims&) = delete;
  Claims& operator=(const Claims&) = delete;

  struct Outcome {
    bool is_new = false;
    DeadJob predecessor;
  };

  // Throws if another live job has the directory. One that cannot be written in is passed over: a
  // load does not need to, and a save will say so itself.
  Outcome claim(const Path& directory);
  bool holds(const Path& directory);

 private:
  void keep_beating();

  const std::shared_ptr<const CoordinatorThread> coordinator_;
  std::mutex mutex_;
  std::condition_variable ended_;
  bool is_over_ = false;
  std::list<Claim> held_;  // the latest first
  std::thread thread_;
};

}  // namespace shardkeep
