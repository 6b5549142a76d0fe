#include "shardkeep/libtorch/world.hpp"

#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <charconv>
#include <cstdlib>
#include <cstring>
#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "gate/gated_group.h"
#include "shardkeep/libtorch/error.hpp"

namespace shardkeep {
namespace {

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

std::string required_variable(const char* name) {
  std::string value = variable(name);
  if (!value.empty()) return value;
  throw Error(c10::str("WORLD_SIZE is set but ", name, " is not; start the ranks with torchrun"));
}

int number_in(const char* name, int least, int most) {
  const std::string text = required_variable(name);
  int number = 0;
  const auto [end, failure] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (failure == std::errc() && *end == '\0' && least <= number && number <= most) return number;
  throw Error(c10::str(name, " is '", text, "', and not a number from ", least, " to ", most));
}

// By itself the store would listen on every interface.
int listen_on_loopback(std::uint16_t port) {
  const int listener = ::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  const int on = 1;
  ::setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  const sockaddr_in address{AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}, {}};
  if (::bind(listener, reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0 &&
      ::listen(listener, SOMAXCONN) == 0) {
    return listener;
  }
  const std::string cause = std::strerror(errno);
  ::close(listener);
  throw Error(c10::str("rank 0 cannot listen on MASTER_PORT ", port, ": ", cause), SK_ERROR_IO);
}

Store join_store(int rank) {
  std::string host = required_variable("MASTER_ADDR");
  c10d::TCPStoreOptions options;
  options.port = static_cast<std::uint16_t>(number_in("MASTER_PORT", 1, UINT16_MAX));
  options.isServer = rank == 0 && variable("TORCHELASTIC_USE_AGENT_STORE") != "True";
  if (host == "localhost") host = "127.0.0.1";
  if (options.isServer && host == "127.0.0.1") {
    options.masterListenFd = listen_on_loopback(options.port);
  }
  // The store may outlast a restart of the ranks.
  return c10::make_intrusive<c10d::PrefixStore>(
      "shardkeep" + variable("TORCHELASTIC_RESTART_COUNT"),
      c10::make_intrusive<c10d::TCPStore>(host, options));
}

std::shared_ptr<World> join_world(const World::MakeGroup& make_group, at::Device device) {
  const int ranks = variable("WORLD_SIZE").empty() ? 1 : number_in("WORLD_SIZE", 1, INT32_MAX);
  const int rank = ranks == 1 ? 0 : number_in("RANK", 0, ranks - 1);
  const Store store = ranks == 1 ? Store(c10::make_intrusive<c10d::HashStore>()) : join_store(rank);
  return std::make_shared<World>(store, rank, ranks, make_group, device);
}

}  // namespace

Group make_gloo_group(const Store& store, int rank, int ranks) {
  using Gloo = c10d::ProcessGroupGloo;
  return c10::make_intrusive<Gloo>(store, rank, ranks, Gloo::Options::create_default());
}

std::shared_ptr<World> World::from_environment(const MakeGroup& make_group, at::Device device) {
  // Never destroyed: a rank that fails would wait at its exit for collectives that cannot end.
  static const auto* const world = new std::shared_ptr<World>(join_world(make_group, device));
  return *world;
}

World::World(Store store, int rank, int ranks, MakeGroup make_group, at::Device device)
    : store_(std::move(store)),
      rank_(rank),
      ranks_(ranks),
      make_group_(std::move(make_group)),
      device_(device),
      gates_(std::make_shared<detail::Gates>(rank)) {
  if (device.is_cuda() && !device.has_index()) throw Error("a World needs a GPU by its index");
  all_ = split(ranks, 1, "all");
}

void World::check_split(int size, int stride) const {
  if (size < 1 || stride < 1 || ranks_ % (std::int64_t{size} * stride) != 0) {
    throw Error(
        c10::str(ranks_, " ranks do not divide into groups of ", size, ", ", stride, " apart"));
  }
}

Group World::split(int size, int stride, const std::string& purpose) {
  check_split(size, stride);
  const int place = rank_ / stride % size;
  const std::string name = c10::str(purpose, ":", rank_ - place * stride, "+", size, "x", stride);
  if (const auto known = groups_.find(name); known != groups_.end()) return known->second;
  std::vector<std::uint32_t> members(size);
  for (int i = 0; i < size; ++i) members[i] = rank_ + (i - place) * stride;
  detail::Gates::OfGroup& gates = gates_->add_group(name, std::move(members));
  gates_->count(gates, "split");  // its members may wait for each other as they connect
  Group group = detail::make_gated(
      make_group_(c10::make_intrusive<c10d::PrefixStore>(name, store_), place, size), gates_, gates,
      device_);
  const std::lock_guard lock(mutex_);
  return groups_[name] = std::move(group);
}

std::map<std::string, std::uint64_t> World::count_collectives() const {
  const std::lock_guard lock(mutex_);
  std::map<std::string, std::uint64_t> counts;
  for (const auto& [name, group] : groups_) counts[name] = group->getSequenceNumberForGroup();
  return counts;
}

}  // namespace shardkeep
