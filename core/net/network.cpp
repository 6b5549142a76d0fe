#include "net/network.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/in.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <filesystem>
#include <functional>
#include <sstream>

#include "base/error.h"
#include "system/host.h"

namespace shardkeep {
namespace {

using Filter = std::function<bool(const Interface&)>;

// Empty for what is no IP address that another host could use.
std::string numeric_address(const sockaddr* address) {
  if (address == nullptr || (address->sa_family != AF_INET && address->sa_family != AF_INET6)) {
    return "";
  }
  const bool is_v6 = address->sa_family == AF_INET6;
  if (is_v6 && IN6_IS_ADDR_LINKLOCAL(&reinterpret_cast<const sockaddr_in6*>(address)->sin6_addr)) {
    return "";
  }
  std::array<char, NI_MAXHOST> text{};
  ::getnameinfo(address, is_v6 ? sizeof(sockaddr_in6) : sizeof(sockaddr_in), text.data(),
                text.size(), nullptr, 0, NI_NUMERICHOST);
  return text.data();
}

// IPv4 comes first.
std::vector<Interface> list_interfaces() {
  ifaddrs* all = nullptr;
  if (::getifaddrs(&all) != 0)
    throw Error(SK_ERROR_RANKS,
                "cannot list the network interfaces; check the limit on open files (ulimit -n)");
  std::vector<Interface> interfaces;
  for (const ifaddrs* one = all; one != nullptr; one = one->ifa_next) {
    const std::string address = numeric_address(one->ifa_addr);
    if (address.empty() || (one->ifa_flags & IFF_UP) == 0) continue;
    interfaces.push_back({one->ifa_name, address, (one->ifa_flags & IFF_LOOPBACK) != 0});
  }
  ::freeifaddrs(all);
  std::stable_partition(interfaces.begin(), interfaces.end(), [](const Interface& one) {
    return one.address.find(':') == std::string::npos;
  });
  return interfaces;
}

Names addresses_of_host_name() {
  Names addresses;
  addrinfo* all = nullptr;
  if (::getaddrinfo(host_name().c_str(), nullptr, nullptr, &all) != 0) return addresses;
  for (const addrinfo* one = all; one != nullptr; one = one->ai_next) {
    addresses.push_back(numeric_address(one->ai_addr));
  }
  ::freeaddrinfo(all);
  return addresses;
}

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

Filter as_nccl_reads(std::string list) {
  const bool avoids = list.starts_with('^');
  if (avoids) list.erase(0, 1);
  const bool is_whole = list.starts_with('=');
  if (is_whole) list.erase(0, 1);
  return [=, names = split_at(list, ',')](const Interface& one) {
    return avoids != std::any_of(names.begin(), names.end(), [&](const std::string& name) {
             return is_whole ? one.name == name : one.name.starts_with(name);
           });
  };
}

std::string show(const std::vector<Interface>& interfaces) {
  Names shown;
  for (const Interface& one : interfaces) {
    shown.push_back(fmt::format("{} ({})", one.name, one.address));
  }
  return list_names(shown);
}

}  // namespace

std::string network_identity() {
  std::error_code ignored;
  return fmt::format("{} {} {}", host_name(), boot_id(),
                     std::filesystem::read_symlink("/proc/thread-self/ns/net", ignored).string());
}

Interface choose_interface(const std::vector<Interface>& interfaces,
                           const InterfaceSettings& wishes) {
  if (!wishes.configured.empty()) {
    for (const Interface& one : interfaces) {
      if (one.name == wishes.configured || one.address == wishes.configured) return one;
    }
    throw Error(SK_ERROR_CONFIG,
                "control.interface is '{}', but the host has {}; name one of those",
                wishes.configured, show(interfaces));
  }
  std::vector<Filter> filters;
  for (const std::string& name : split_at(wishes.gloo, ',')) {
    filters.push_back(as_nccl_reads("=" + name));
  }
  if (!wishes.nccl.empty()) filters.push_back(as_nccl_reads(wishes.nccl));
  // Gloo's default, then NCCL's.
  filters.emplace_back([&](const Interface& one) {
    return std::count(wishes.of_host_name.begin(), wishes.of_host_name.end(), one.address) > 0;
  });
  for (const char* list : {"ib", "^docker,virbr", "^"}) filters.push_back(as_nccl_reads(list));

  for (const Filter& fits : filters) {
    for (const Interface& one : interfaces) {
      if (!one.is_loopback && fits(one)) return one;
    }
  }
  throw Error(SK_ERROR_RANKS,
              "the ranks are on several hosts, but this one has only {}; set control.interface",
              show(interfaces));
}

Interface choose_own_interface(const std::string& configured) {
  // A name server may be slow, so it is asked only if its answer can count.
  return choose_interface(
      list_interfaces(),
      {configured, variable("GLOO_SOCKET_IFNAME"), variable("NCCL_SOCKET_IFNAME"),
       configured.empty() && variable("GLOO_SOCKET_IFNAME").empty() ? addresses_of_host_name()
                                                                    : Names()});
}

}  // namespace shardkeep
