// The coordinator on its socket and thread. Rank 0 has the job's one hub.
#pragma once

#include <future>
#include <memory>

#include "control/coordinator.h"
#include "control/socket_loop.h"

namespace shardkeep {

class Hub {
 public:
  Hub(const Address& address, int ranks, double timeout_seconds);

  // Waits until rank 0's leaving, and so all that it said before, has been passed on.
  void wait_for_farewell();

 private:
  Hub(std::unique_ptr<SocketLoop> loop, int ranks, double timeout_seconds);

  Coordinator coordinator_;
  std::promise<void> farewell_;
  std::unique_ptr<SocketLoop> loop_;  // last, so that its thread stops first
};

}  // namespace shardkeep
