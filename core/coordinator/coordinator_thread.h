// The coordinator on its socket and thread. Only rank 0 has one.
#pragma once

#include <future>
#include <memory>
#include <mutex>

#include "coordinator/coordinator.h"
#include "net/socket_loop.h"

namespace shardkeep {

class CoordinatorThread {
 public:
  // Takes a loop that listens and has not started.
  CoordinatorThread(std::unique_ptr<SocketLoop> loop, const std::vector<int>& hosts,
                    const std::vector<int>& relays, Patience patience);

  // From any thread: as of the last tick.
  JobStatus status() const;

  // Waits until rank 0's leaving, and so all that it said before, has been passed on.
  void wait_for_farewell();

 private:
  void tick(double elapsed_seconds);

  Routes routes_;
  Coordinator coordinator_;
  mutable std::mutex mutex_;
  JobStatus status_;
  std::promise<void> farewell_;
  std::unique_ptr<SocketLoop> loop_;  // last, so that its thread stops first
};

}  // namespace shardkeep
