// The run directories that a job holds. Rank 0 has them, and a thread that keeps them current.
#pragma once

#include <condition_variable>
#include <list>
#include <memory>
#include <mutex>
#include <thread>

#include "coordinator/coordinator_thread.h"
#include "store/store.h"

namespace shardkeep {

// Thread-safe.
class Claims {
 public:
  Claims(std::shared_ptr<Store> store, std::shared_ptr<const CoordinatorThread> coordinator)
      : store_(std::move(store)), coordinator_(std::move(coordinator)) {}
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

  const std::shared_ptr<Store> store_;
  const std::shared_ptr<const CoordinatorThread> coordinator_;
  std::mutex mutex_;
  std::condition_variable ended_;
  bool is_over_ = false;
  std::list<std::unique_ptr<Claim>> held_;  // the latest first
  std::thread thread_;
};

}  // namespace shardkeep
