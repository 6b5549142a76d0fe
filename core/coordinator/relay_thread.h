// A host's relay on its sockets and thread.
#pragma once

#include <future>
#include <memory>

#include "coordinator/host_relay.h"
#include "net/socket_loop.h"

namespace shardkeep {

class RelayThread {
 public:
  // Takes a loop that listens, is connected to rank 0, and has not started.
  RelayThread(std::unique_ptr<SocketLoop> loop, const RankSet& ranks);

  // Waits until its own rank's leaving, and so all that it said before, has been passed on.
  void wait_for_farewell();

 private:
  HostRelay relay_;
  bool has_noted_ = false;
  std::promise<void> farewell_;
  std::unique_ptr<SocketLoop> loop_;  // last, so that its thread stops first
};

}  // namespace shardkeep
