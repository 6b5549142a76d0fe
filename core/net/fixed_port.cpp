#include "net/fixed_port.h"

#include <linux/filter.h>
#include <netdb.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "base/error.h"
#include "system/descriptors.h"

namespace shardkeep {
namespace {

struct Listeners {
  std::vector<int> descriptors;  // in the order that the kernel has them in
  int latest = -1;
};

std::mutex listeners_mutex;

Listeners& listeners_at(const std::string& endpoint) {
  // Never destroyed: a keeper's threads may still run while the process exits.
  static auto* const all = new std::map<std::pair<pid_t, std::string>, Listeners>;
  return (*all)[{::getpid(), endpoint}];
}

void turn_on(int descriptor, int option) {
  const int on = 1;
  ::setsockopt(descriptor, SOL_SOCKET, option, &on, sizeof on);
}

// The kernel would otherwise deal connections out among them.
void steer_to_latest(const Listeners& listeners) {
  const std::vector<int>& all = listeners.descriptors;
  const auto place = std::ranges::find(all, listeners.latest);
  if (all.size() < 2 || place == all.end()) return;
  sock_filter answer{BPF_RET | BPF_K, 0, 0, static_cast<std::uint32_t>(place - all.begin())};
  const sock_fprog program{1, &answer};
  ::setsockopt(listeners.latest, SOL_SOCKET, SO_ATTACH_REUSEPORT_CBPF, &program, sizeof program);
}

}  // namespace

FixedPort::FixedPort(const std::string& address, int port)
    : endpoint_(fmt::format("port {} of {}", port, address)) {
  const addrinfo hints{.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int code =
          ::getaddrinfo(address.c_str(), std::to_string(port).c_str(), &hints, &found)) {
    throw Error(SK_ERROR_RANKS,
                "cannot listen on {}: {}; choose another control.port or control.interface",
                endpoint_, ::gai_strerror(code));
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> place(found, ::freeaddrinfo);
  const std::lock_guard lock(listeners_mutex);
  Listeners& listeners = listeners_at(endpoint_);
  descriptor_ = ::socket(place->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
  turn_on(descriptor_, SO_REUSEADDR);
  // Not for the first, which must fail if another job has the port.
  for (const int earlier : listeners.descriptors) {
    turn_on(earlier, SO_REUSEPORT);
    turn_on(descriptor_, SO_REUSEPORT);
  }
  if (::bind(descriptor_, place->ai_addr, place->ai_addrlen) != 0 ||
      ::listen(descriptor_, SOMAXCONN) != 0) {
    const std::string cause = describe_errno(errno);
    ::close(descriptor_);
    throw Error(SK_ERROR_RANKS,
                "cannot listen on {}: {}; choose another control.port or control.interface",
                endpoint_, cause);
  }
  listeners.descriptors.push_back(listeners.latest = descriptor_);
  steer_to_latest(listeners);
}

FixedPort::~FixedPort() {
  const std::lock_guard lock(listeners_mutex);
  Listeners& listeners = listeners_at(endpoint_);
  ::shutdown(descriptor_, SHUT_RDWR);
  ::close(descriptor_);
  // The kernel moves its last one into the gap.
  std::ranges::replace(listeners.descriptors, descriptor_, int{listeners.descriptors.back()});
  listeners.descriptors.pop_back();
  steer_to_latest(listeners);
}

}  // namespace shardkeep
