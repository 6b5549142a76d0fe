#include "coordinator/routes.h"

#include <map>

namespace shardkeep {

Routes::Routes(std::vector<int> relays, Send send)
    : relays_(std::move(relays)), send_(std::move(send)), is_disconnected_(relays_.size()) {}

RankSet Routes::send(const RankSet& ranks, Message message) {
  RankSet missed;
  std::map<int, RankSet> by_relay;
  message.ranks = {};
  for (const int rank : ranks.list()) {
    const int relay = relays_.at(rank);
    if (relay != kNoRelay) by_relay.try_emplace(by_relay.end(), relay)->second.add(rank);
    if (relay != kNoRelay ? is_disconnected_[rank] : !send_(rank, message)) missed.add(rank);
  }
  for (auto& [relay, receivers] : by_relay) {
    message.ranks = std::move(receivers);
    if (send_(relay, message)) continue;
    for (const int rank : message.ranks.list()) missed.add(rank);
  }
  return missed;
}

std::vector<int> Routes::find_senders(int connection, const Message& message) {
  if (relays_.at(connection) == kNoRelay) return {connection};
  std::vector<int> senders = message.ranks.list();
  for (const int rank : senders) {
    if (relays_.at(rank) != connection) throw Error(SK_ERROR_RANKS, "it spoke for another host");
    is_disconnected_[rank] = message.is<Disconnected>();
  }
  if (message.is<Disconnected>()) senders.clear();
  return senders;
}

}  // namespace shardkeep
