#include "coordinator/coordinator.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/error.h"

namespace shardkeep {
namespace {

constexpr double kFirstNoticeSeconds = 10;
constexpr double kLongestNoticeSeconds = 600;

}  // namespace

Coordinator::Coordinator(const std::vector<int>& hosts, Patience patience, Send send)
    : timeout_seconds_(patience.timeout_seconds),
      send_(std::move(send)),
      watchdog_(static_cast<int>(hosts.size()), patience),
      gates_(hosts, send_),
      replicas_(static_cast<int>(hosts.size()), send_),
      peers_(hosts.size()) {}

void Coordinator::receive(int rank, const Message& message) {
  Peer& peer = peers_.at(rank);
  if (peer.left && message.type != MessageType::kLeave) return;
  peer.heard_at = now_;
  peer.connected = true;
  if (!std::exchange(peer.has_arrived, true) && ++arrived_ == std::ssize(peers_)) welcome_others();

  if (concerns_gates(message.type)) return gates_.receive(rank, message);
  switch (message.type) {
    case MessageType::kHeartbeat:
      peer.heartbeat = message.fields;
      return;
    case MessageType::kWelcome:
      peer.is_welcomed = true;
      return welcome_rank_0();
    case MessageType::kPropose:
      return propose(message.fields.at("stop"));
    case MessageType::kOffer:
      return take_offer(message);
    case MessageType::kTrackedOptimizers:
    case MessageType::kReplicas:
      return replicas_.receive(rank, message);
    case MessageType::kOpen:
      return open(message.fields);
    case MessageType::kClosing:
      peer.closing = true;
      if (lower_floor(closing_floor_, message.fields.at("counts"))) {
        broadcast({MessageType::kFloor, 0, {{"counts", closing_floor_}}});
      }
      return watch_closing();
    case MessageType::kDropped:
      peer.dropped = true;
      return watch_dropping();
    case MessageType::kStuck:
      stuck_ = rank;
      return watch_closing();
    case MessageType::kLeave:
      return leave(rank, message.fields.at("failure"));
    default:
      // A request that has ended may still have messages on their way.
      const auto request = requests_.find(message.request);
      if (request != requests_.end()) handle(rank, message, request->second);
  }
}

void Coordinator::expel(int rank, const std::string& why) {
  send_(rank, {MessageType::kLeave,
               0,
               {{"failure", fmt::format("rank 0 has given rank {} up: {}", rank, why)}}});
  leave(rank, why);
}

void Coordinator::tick(double elapsed_seconds) {
  now_ += elapsed_seconds;
  if (arrived_ < std::ssize(peers_)) return;
  for (int rank = 0; rank < std::ssize(peers_); ++rank) peers_[rank].connected = send_(rank, {});
  welcome_rank_0();
  // Not for one that is only silent: it may wake, and save.
  gates_.set_lifted(std::any_of(peers_.begin(), peers_.end(),
                                [](const Peer& peer) { return peer.left || !peer.connected; }));
  gates_.tick();
  replicas_.tick(elapsed_seconds);
  heed_lost_ranks();
  for (auto next = requests_.begin(); next != requests_.end();) {
    auto& [id, request] = *next++;
    watch_request(id, request, elapsed_seconds);
  }
  watch_dropping();
  watch_closing();
  const bool is_explained =
      !requests_.empty() ||
      std::any_of(peers_.begin(), peers_.end(), [](const Peer& peer) { return peer.closing; });
  for (const std::string& warning : watchdog_.watch(status(), now_, is_explained)) {
    send_(0, {MessageType::kWarning, 0, {{"text", warning}}});
  }
}

JobStatus Coordinator::status() const {
  JobStatus status{.still_seconds = watchdog_.still_seconds(now_)};
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    status.ranks.push_back({peers_[rank].heartbeat, why_lost(rank)});
  }
  return status;
}

void Coordinator::welcome_others() {
  for (int rank = 1; rank < std::ssize(peers_); ++rank) send_(rank, {MessageType::kWelcome});
  welcome_rank_0();
}

// Last, since its script may end the process at once, and with it a welcome that is on its way.
void Coordinator::welcome_rank_0() {
  while (next_unwelcomed_ < std::ssize(peers_) &&
         (peers_[next_unwelcomed_].is_welcomed || why_lost(next_unwelcomed_))) {
    ++next_unwelcomed_;
  }
  if (next_unwelcomed_ != std::ssize(peers_)) return;
  ++next_unwelcomed_;
  send_(0, {MessageType::kWelcome});
}

void Coordinator::leave(int rank, const std::string& failure) {
  if (!peers_[rank].left) peers_[rank].left = failure;
  heed_lost_ranks();
  watch_closing();
  // The others would otherwise learn only from the silence that the coordinator is gone.
  if (rank == 0) broadcast({MessageType::kLeave, 0, {{"failure", root_cause(0)}}});
}

// Each rank offers the first turn that it has not taken, and takes none until the answer. So all
// can still take the latest that is offered.
void Coordinator::propose(const std::string& stop) {
  if (!poll_) {
    poll_ = Poll();
    broadcast({MessageType::kPropose, ++last_poll_});
  }
  if (poll_->stop.empty()) poll_->stop = stop;
  heed_lost_ranks();
}

void Coordinator::take_offer(const Message& offer) {
  if (!poll_ || offer.request != last_poll_) return;
  poll_->turn = std::max(poll_->turn, offer.fields.at("turn").get<std::int64_t>());
  if (++poll_->offers < std::ssize(peers_)) return;
  broadcast({MessageType::kAgreed, 0, {{"turn", poll_->turn}, {"stop", poll_->stop}}});
  is_stopping_ = is_stopping_ || !poll_->stop.empty();
  poll_.reset();
}

// Also a stop that is agreed on, since without that rank its turn may never come.
void Coordinator::abandon_poll(int lost) {
  if (!poll_ && !is_stopping_) return;
  broadcast({MessageType::kAgreed, 0, {{"failure", root_cause(lost)}}});
  poll_.reset();
  is_stopping_ = false;
}

void Coordinator::open(const Json& fields) {
  // The rank has yet to see a request that may be the one it wants. It asks again if not.
  if (fields.at("seen") != last_request_) return;
  const double least = fields.value("least_timeout", 0.0);
  requests_[++last_request_] = {.goal = fields.at("goal"),
                                .timeout_seconds = std::max(least, timeout_seconds_),
                                .round_began_at = now_,
                                .next_notice_at = now_ + notice_delay(0),
                                .reports = std::vector<int>(peers_.size()),
                                .done = std::vector<bool>(peers_.size())};
  broadcast({MessageType::kAnnounce, last_request_, {{"spec", fields.at("spec")}}});
  heed_lost_ranks();
}

void Coordinator::handle(int rank, const Message& message, Request& request) {
  const Json& fields = message.fields;
  switch (message.type) {
    case MessageType::kArmed:
      if (++request.armed == std::ssize(peers_)) broadcast(message);
      return;
    case MessageType::kReport:
      ++request.reports[rank];
      request.done[rank] = fields.at("last").get<bool>();
      if (fields.contains("counts")) share_floor(message.request, request, fields.at("counts"));
      send_(0, {MessageType::kReport, message.request, {{"rank", rank}}, message.payload});
      return;
    case MessageType::kDecision:
      ++request.rounds_decided;
      request.round_began_at = now_;
      request.next_notice_at = now_ + notice_delay(0);
      broadcast(message);
      if (fields.at("last").get<bool>()) requests_.erase(message.request);
      return;
    case MessageType::kData:
    case MessageType::kFile:
      for (const std::int64_t receiver : fields.at("to")) {
        if (receiver < 0 || receiver >= std::ssize(peers_)) {
          throw Error(SK_ERROR_RANKS, "there is no rank {}", receiver);
        }
        send_(static_cast<int>(receiver), message);
      }
      return;
    case MessageType::kFail:
      // After its last report a rank has no say: rank 0 may be committing.
      if (rank != 0 && request.done[rank]) return;
      broadcast(message);
      requests_.erase(message.request);
      return;
    default:
      return;
  }
}

void Coordinator::share_floor(std::uint64_t id, Request& request, const Counts& counts) {
  if (!lower_floor(request.floor, counts)) return;
  const Message message{MessageType::kFloor, id, {{"counts", request.floor}}};
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    if (request.reports[rank] == 0) send_(rank, message);
  }
}

void Coordinator::fail(std::uint64_t id, const std::string& message) {
  broadcast({MessageType::kFail, id, {{"code", SK_ERROR_RANKS}, {"message", message}}});
  requests_.erase(id);
}

void Coordinator::heed_lost_ranks() {
  if (requests_.empty() && !poll_ && !is_stopping_) return;
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    if (!why_lost(rank)) continue;
    abandon_poll(rank);
    for (auto next = requests_.begin(); next != requests_.end();) {
      const auto& [id, request] = *next++;
      if (rank == 0 || !request.done[rank]) fail(id, root_cause(rank));
    }
  }
}

void Coordinator::watch_request(std::uint64_t id, Request& request, double elapsed_seconds) {
  std::vector<int> awaited;
  std::vector<int> late;
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    if (request.reports[rank] > request.rounds_decided) continue;
    awaited.push_back(rank);
    if (request.rounds_decided == 0 && !peers_[rank].heartbeat.busy) late.push_back(rank);
  }
  // Only the arrival has a deadline. After it, the ranks do work that ends.
  if (!late.empty()) request.late_seconds += elapsed_seconds;
  if (!late.empty() && request.late_seconds > request.timeout_seconds) {
    return fail(id, fmt::format("{} did not {} within {} s. If that is only slow, raise "
                                "control.timeout",
                                describe(late), request.goal, request.timeout_seconds));
  }
  if (now_ < request.next_notice_at) return;
  const double waited = now_ - request.round_began_at;
  request.next_notice_at = now_ + notice_delay(waited);
  if (awaited.empty()) awaited.push_back(0);
  broadcast({MessageType::kNotice,
             id,
             {{"text", fmt::format("has waited {:.0f} s for {}", waited, describe(awaited))}}});
}

void Coordinator::watch_dropping() {
  const auto is_done = [](const Peer& peer) { return peer.dropped || peer.closing || peer.left; };
  if (!std::ranges::all_of(peers_, is_done)) return;
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    Peer& peer = peers_[rank];
    if (peer.dropped && !std::exchange(peer.released, true)) send_(rank, {MessageType::kDropped});
  }
}

void Coordinator::watch_closing() {
  std::vector<int> closing;
  std::vector<int> working;
  std::optional<std::string> broken;
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    if (const std::optional<std::string> why = why_lost(rank)) {
      if (!broken && !peers_[rank].dismissed) broken = why;
    } else {
      (peers_[rank].closing ? closing : working).push_back(rank);
    }
  }
  if (closing.empty()) return;
  // With a rank gone no request can succeed, so there is nothing left to stay for.
  has_dismissed_ = has_dismissed_ || working.empty() || broken || stuck_;
  if (has_dismissed_) {
    Message finish{MessageType::kFinish};
    if (stuck_) {
      finish.fields["warning"] =
          fmt::format("waits no longer: {} is in a collective that a closing rank never entered",
                      describe({*stuck_}));
    } else if (broken) {
      finish.fields["warning"] = "waits no longer: " + *broken;
    }
    for (const int rank : closing) {
      if (!std::exchange(peers_[rank].dismissed, true)) send_(rank, finish);
    }
    return;
  }
  if (!closing_began_at_) {
    closing_began_at_ = now_;
    next_closing_notice_at_ = now_ + notice_delay(0);
  }
  if (now_ < next_closing_notice_at_) return;
  const double waited = now_ - *closing_began_at_;
  next_closing_notice_at_ = now_ + notice_delay(waited);
  const Json text = fmt::format("has waited {:.0f} s for {}", waited, describe(working));
  for (const int rank : closing) send_(rank, {MessageType::kNotice, 0, {{"text", text}}});
}

void Coordinator::broadcast(const Message& message) {
  for (int rank = 0; rank < std::ssize(peers_); ++rank) send_(rank, message);
}

std::optional<std::string> Coordinator::why_lost(int rank) const {
  const Peer& peer = peers_[rank];
  if (peer.left) {
    return peer.left->empty() ? fmt::format("rank {} has closed its keeper", rank)
                              : fmt::format("rank {} left on an error ({})", rank, *peer.left);
  }
  const double silent = now_ - peer.heard_at;
  if (peer.connected && silent < kSilenceSeconds) return std::nullopt;
  return fmt::format("rank {} stopped answering {:.0f} s ago (last seen at step {}, {})", rank,
                     silent, peer.heartbeat.step, peer.heartbeat.activity);
}

// A rank that was closing has most likely gone because another was lost.
std::string Coordinator::root_cause(int lost) const {
  for (int rank = 0; rank < std::ssize(peers_) && peers_[lost].closing; ++rank) {
    const std::optional<std::string> why = why_lost(rank);
    if (why && !peers_[rank].closing) return *why;
  }
  return why_lost(lost).value_or("");
}

std::string Coordinator::describe(const std::vector<int>& ranks) const {
  return describe_ranks(status(), ranks);
}

// Doubles, so that an hour's wait takes a dozen lines.
double Coordinator::notice_delay(double waited_seconds) const {
  return std::clamp(waited_seconds, std::min(kFirstNoticeSeconds, timeout_seconds_ / 2),
                    kLongestNoticeSeconds);
}

}  // namespace shardkeep
