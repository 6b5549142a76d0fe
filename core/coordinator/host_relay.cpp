#include "coordinator/host_relay.h"

namespace shardkeep {
namespace {

// A count that is forgotten too early only delays a report until the next tick.
constexpr std::uint64_t kRequestsCounted = 64;

std::string content_of(const Message& message) {
  return encode_head({message.content, message.request});
}

}  // namespace

HostRelay::HostRelay(const RankSet& ranks, SendUp send_up, SendDown send_down)
    : ranks_(ranks.list()), send_up_(std::move(send_up)), send_down_(std::move(send_down)) {}

void HostRelay::receive_from_rank(int rank, Message message) {
  if (is_over_) return;
  if (message.is<Heartbeat>()) {
    heartbeats_[rank] = std::move(message);
    // The first ones tell the coordinator that the ranks have arrived.
    if (heartbeats_.size() == ranks_.size() && !std::exchange(has_sent_all_heartbeats_, true)) {
      send_heartbeats();
    }
    return;
  }
  if (message.is<OpenRequest>()) {
    if (message.as<OpenRequest>().latest_seen != latest_request_) return;
    if (std::exchange(has_asked_to_open_, true)) return void(opens_[rank] = std::move(message));
  }
  if (message.is<Failure>()) has_failure_ = true;
  if (message.is<Farewell>()) {
    const std::string& failure = message.as<Farewell>().failure;
    has_failure_ = has_failure_ || !failure.empty();
    is_over_ = rank == ranks_.front();
    for (std::size_t i = 1; is_over_ && i < ranks_.size(); ++i) {
      send_down_(ranks_[i], {Farewell{explain_departure(failure)}});
    }
  }
  const bool waits = may_hold(message);
  hold(rank, std::move(message));
  if (!waits) flush();
}

// A rank closes before its host's others only once another is lost or stuck, which is the cause.
std::string HostRelay::explain_departure(const std::string& failure) const {
  if (failure.empty() && dismissal_)
    return fmt::format("rank {} has closed its keeper, and {}", ranks_.front(), *dismissal_);
  if (failure.empty() && silent_seconds_ >= kSilenceSeconds / 2)
    return fmt::format("rank 0 stopped answering {:.0f} s ago", silent_seconds_);
  return describe_departure(ranks_.front(), failure);
}

// What the coordinator acts on only once every rank has sent it waits for the host's last.
bool HostRelay::may_hold(const Message& message) {
  if (!message.is<RoundReport, RequestKnown>()) return false;
  const std::pair key(message.request, message.content.index());
  if (++arrived_[key] == ranks_.size()) {
    arrived_.erase(key);
    return false;
  }
  if (!message.is<RoundReport>()) return true;
  // A peer may be ready only once it has heard of these.
  const std::optional<Counts>& counts = message.as<RoundReport>().counts;
  if (counts && floor_.first != message.request) floor_ = {message.request, {}};
  return !counts || !lower_floor(floor_.second, *counts);
}

void HostRelay::hold(int rank, Message message) {
  for (auto same = held_.rbegin(); same != held_.rend() && !same->ranks.contains(rank); ++same) {
    if (same->bytes() == message.bytes() && content_of(*same) == content_of(message)) {
      return same->ranks.add(rank);
    }
  }
  message.ranks = {rank};
  held_.push_back(std::move(message));
}

void HostRelay::flush() {
  if (!held_.empty()) send_up_(std::exchange(held_, {}));
}

void HostRelay::send_heartbeats() {
  for (auto& [rank, heartbeat] : std::exchange(heartbeats_, {})) hold(rank, std::move(heartbeat));
  if (!disconnected_.empty()) {
    held_.push_back({.content = Disconnected(), .ranks = std::exchange(disconnected_, {})});
  }
  flush();
}

void HostRelay::receive_from_coordinator(const Message& message) {
  if (is_over_) return;
  silent_seconds_ = 0;
  if (message.is<NewRequest>()) {
    latest_request_ = message.request;
    has_asked_to_open_ = false;
    opens_.clear();
    std::erase_if(arrived_, [&](const auto& count) {
      return count.first.first + kRequestsCounted < latest_request_;
    });
  }
  if (message.is<Dismissal>() && message.ranks.contains(ranks_.front()))
    dismissal_ = message.as<Dismissal>().warning;
  for (const int rank : message.ranks.list()) {
    if (!send_down_(rank, message)) disconnected_.add(rank);
  }
  if (!message.is<Farewell>() || !message.ranks.contains(ranks_.front())) return;
  is_over_ = true;
  has_failure_ = false;
}

void HostRelay::expel(int rank, const std::string& why) {
  send_down_(
      rank, {Farewell{fmt::format("rank {} has given rank {} up: {}", ranks_.front(), rank, why)}});
  receive_from_rank(rank, {Farewell{why}});
}

void HostRelay::tick(double elapsed_seconds) {
  if (is_over_) return;
  for (auto& [rank, open] : std::exchange(opens_, {})) hold(rank, std::move(open));
  send_heartbeats();
  // So that they can tell whose silence it is.
  if ((silent_seconds_ += elapsed_seconds) < kSilenceSeconds / 4) return;
  for (const int rank : ranks_) send_down_(rank, {RelayHere()});
}

}  // namespace shardkeep
