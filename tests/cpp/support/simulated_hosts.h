// Real gates, shared counters and a relay, for ranks that are no processes and hosts with no
// sockets.
#pragma once

#include <deque>
#include <numeric>

#include "coordinator/gate_relay.h"
#include "gate/gate.h"

namespace shardkeep {

// Thread-safe. A message is handled on the thread that posts it.
class SimulatedHosts {
 public:
  // For each rank, the lowest one on its host.
  explicit SimulatedHosts(const std::vector<int>& hosts)
      : relay_(hosts, [this](int rank, const Message& message) {
          const std::optional<Message> answer = gates_[rank]->receive(carry(message));
          if (answer) posted_.emplace_back(rank, *answer);
          return true;
        }) {
    const int ranks = static_cast<int>(hosts.size());
    std::vector<std::unique_ptr<SharedCounters>> counters;
    std::map<int, std::map<int, CountersAddress>> addresses;
    for (int rank = 0; rank < ranks; ++rank) {
      counters.push_back(std::make_unique<SharedCounters>(rank));
      addresses[hosts[rank]][rank] = counters.back()->address();
    }
    for (int rank = 0; rank < ranks; ++rank) {
      counters[rank]->connect(addresses[hosts[rank]]);
      gates_.push_back(std::make_unique<Gate>(
          Gate::Settings{rank, ranks, true, addresses.size() > 1}, std::move(counters[rank]),
          [this, rank](const Message& message) { post(rank, message); }));
    }
  }

  static std::vector<int> evenly(int hosts, int ranks_on_each) {
    std::vector<int> lowest;
    for (int host = 0; host < hosts; ++host) {
      lowest.insert(lowest.end(), ranks_on_each, host * ranks_on_each);
    }
    return lowest;
  }

  Gate& gate(int rank) { return *gates_[rank]; }

  void post(int rank, const Message& message) {
    const std::lock_guard lock(mutex_);
    for (posted_.emplace_back(rank, message); !posted_.empty(); posted_.pop_front()) {
      relay_.receive(posted_.front().first, carry(posted_.front().second));
    }
  }

  struct Traffic {
    std::uint64_t messages = 0;
    std::uint64_t bytes = 0;
  };
  // In both directions, since the last call.
  Traffic take_traffic() {
    const std::lock_guard lock(mutex_);
    return std::exchange(traffic_, {});
  }

 private:
  Message carry(const Message& message) {
    const std::string bytes = encode_head(message);
    ++traffic_.messages;
    traffic_.bytes += bytes.size();
    return decode_head(bytes);
  }

  std::mutex mutex_;
  std::deque<std::pair<int, Message>> posted_;
  Traffic traffic_;
  GateRelay relay_;
  std::vector<std::unique_ptr<Gate>> gates_;
};

// Takes all ranks through one collective of them all, in the order of their numbers. Throws if the
// gate opens for one before the last has come, or stays shut after that.
inline void pass_one_gate(SimulatedHosts& hosts, const std::vector<Gate::Group*>& groups) {
  const int ranks = static_cast<int>(groups.size());
  for (int rank = 0; rank < ranks; ++rank) {
    if (hosts.gate(0).wait(*groups[0], 0, nullptr) && rank > 0) {
      throw Error(SK_ERROR_INTERNAL, "the gate opened before rank {} had come", rank);
    }
    hosts.gate(rank).reach(*groups[rank], "barrier");
  }
  for (int rank = 0; rank < ranks; ++rank) {
    if (hosts.gate(rank).wait(*groups[rank], 0, nullptr)) continue;
    throw Error(SK_ERROR_INTERNAL, "the gate stayed shut for rank {}", rank);
  }
}

inline std::vector<Gate::Group*> group_of_all(SimulatedHosts& hosts, int ranks) {
  std::vector<int> members(ranks);
  std::iota(members.begin(), members.end(), 0);
  std::vector<Gate::Group*> groups(ranks);
  for (const int rank : members) groups[rank] = &hosts.gate(rank).group("all", members);
  return groups;
}

}  // namespace shardkeep
