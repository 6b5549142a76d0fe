// Which host this is, and the address at which other hosts can reach it.
#pragma once

#include <string>
#include <vector>

#include "base/text.h"

namespace shardkeep {

// Equal for processes that can reach each other's abstract Unix sockets.
std::string network_identity();

struct Interface {
  std::string name;
  std::string address;  // numeric
  bool is_loopback = false;
};

// In the order in which they count. Each may be empty.
struct InterfaceSettings {
  std::string configured;  // control.interface: a name or an address
  std::string gloo;        // GLOO_SOCKET_IFNAME: names
  std::string nccl;        // NCCL_SOCKET_IFNAME: prefixes, after '^' to avoid, after '=' whole
  Names of_host_name;      // the addresses that the host's name has
};

// Only the configuration can choose a loopback interface. Throws if none fits.
Interface choose_interface(const std::vector<Interface>& interfaces,
                           const InterfaceSettings& wishes);

// The same, for this host and its environment.
Interface choose_own_interface(const std::string& configured);

}  // namespace shardkeep
