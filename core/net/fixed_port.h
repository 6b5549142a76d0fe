// Listening on control.port, which the keepers of one process share and its forked workers inherit.
#pragma once

#include <string>

namespace shardkeep {

// New connections go to the latest that was made. Thread-safe.
class FixedPort {
 public:
  // Throws an Error with SK_ERROR_RANKS if another process has the port.
  FixedPort(const std::string& address, int port);
  // Ends the listening also for every copy of the descriptor, so nothing may still use one.
  ~FixedPort();
  FixedPort(const FixedPort&) = delete;
  FixedPort& operator=(const FixedPort&) = delete;

  int descriptor() const { return descriptor_; }

 private:
  const std::string endpoint_;
  int descriptor_ = -1;
};

}  // namespace shardkeep
