#include "coordinator/coordinator.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/error.h"

namespace shardkeep {
namespace {

constexpr double kFirstNoticeSeconds = 10;
constexpr double kLongestNoticeSeconds = 600;

}  // namespace

Coordinator::Coordinator(const std::vector<int>& hosts, Patience patience, SendToRanks send,
                         const std::vector<int>& relays)
    : timeout_seconds_(patience.timeout_seconds),
      send_(std::move(send)),
      watchdog_(static_cast<int>(hosts.size()), patience),
      gates_(hosts, [this](int rank, const Message& one) { return send_({rank}, one).empty(); }),
      replicas_(static_cast<int>(hosts.size()), send_),
      peers_(hosts.size()),
      unwelcomed_{{0}, {}, {}} {
  for (int rank = 1; rank < std::ssize(peers_); ++rank) {
    if (!relays.empty()) peers_[rank].relay = relays[rank];
    unwelcomed_[peers_[rank].relay == rank ? 1 : 2].push_back(rank);
  }
}

void Coordinator::take(int rank, const Message& message) {
  Peer& peer = peers_.at(rank);
  if (peer.left && !message.is<Farewell>()) return;
  peer.heard_at = now_;
  peer.connected = true;
  if (!std::exchange(peer.has_arrived, true) && ++arrived_ == std::ssize(peers_)) welcome();

  if (message.concerns_gates()) return gates_.receive(rank, message);
  if (message.is<TrackedModels, TrackedOptimizers, Replicas>())
    return replicas_.receive(rank, message);
  message.visit([&](const Heartbeat& heartbeat) { peer.heartbeat = heartbeat; },
                [&](const Welcome&) {
                  peer.is_welcomed = true;
                  welcome();
                },
                [&](const SaveProposal& proposal) { propose(proposal.stop); },
                [&](const TurnOffer& offer) { take_offer(offer); },
                [&](const OpenRequest& asked) { open(asked); },
                [&](const Closing& closing) {
                  peer.closing = true;
                  if (lower_floor(closing_floor_, closing.counts))
                    broadcast({CollectiveFloor{closing_floor_}});
                  is_unsettled_ = true;
                },
                [&](const KeeperDropped&) { peer.dropped = is_unsettled_ = true; },
                [&](const Stuck&) {
                  stuck_ = rank;
                  is_unsettled_ = true;
                },
                [&](const Farewell& farewell) { leave(rank, farewell.failure); },
                [&](const auto&) { handle(rank, message); });
}

void Coordinator::settle() {
  if (!std::exchange(is_unsettled_, false)) return;
  watch_dropping();
  watch_closing();
}

void Coordinator::expel(int rank, const std::string& why) {
  send_({rank}, {Farewell{fmt::format("rank 0 has given rank {} up: {}", rank, why)}});
  leave(rank, why);
  settle();
}

void Coordinator::tick(double elapsed_seconds) {
  now_ += elapsed_seconds;
  if (arrived_ < std::ssize(peers_)) return;
  const RankSet missed = send_(RankSet::below(static_cast<int>(peers_.size())), {StillHere()});
  for (int rank = 0; rank < std::ssize(peers_); ++rank)
    peers_[rank].connected = !missed.contains(rank);
  for (int rank = 0; rank < std::ssize(peers_); ++rank)
    peers_[rank].is_lost_alone = is_lost(rank) && blame(rank) == rank;
  welcome();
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
    send_({0}, {JobWarning{warning}});
  }
}

JobStatus Coordinator::status() const {
  JobStatus status{.still_seconds = watchdog_.still_seconds(now_)};
  status.ranks.reserve(peers_.size());
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    status.ranks.push_back({peers_[rank].heartbeat, why_lost(rank)});
  }
  return status;
}

// A script may end its process at once, and with it the welcomes that are on their way through it.
// So the ranks with relays come after the others, and rank 0 comes last.
void Coordinator::welcome() {
  while (arrived_ == std::ssize(peers_) && !unwelcomed_.empty()) {
    while (!awaited_.empty() && (peers_[awaited_.back()].is_welcomed || is_lost(awaited_.back()))) {
      awaited_.pop_back();
    }
    if (!awaited_.empty()) return;
    awaited_ = std::move(unwelcomed_.back());
    unwelcomed_.pop_back();
    RankSet next;
    for (const int rank : awaited_) next.add(rank);
    send_(next, {Welcome()});
  }
}

void Coordinator::leave(int rank, const std::string& failure) {
  if (!peers_[rank].left) peers_[rank].left = failure;
  heed_lost_ranks();
  is_unsettled_ = true;
  if (rank != 0) return;
  settle();
  // The others would otherwise learn only from the silence that the coordinator is gone.
  broadcast({Farewell{root_cause(0)}});
}

// Each rank offers the first turn that it has not taken, and takes none until the answer. So all
// can still take the latest that is offered.
void Coordinator::propose(const std::string& stop) {
  if (!poll_) {
    poll_ = Poll();
    broadcast({TurnPoll{++last_poll_}});
  }
  if (poll_->stop.empty()) poll_->stop = stop;
  heed_lost_ranks();
}

void Coordinator::take_offer(const TurnOffer& offer) {
  if (!poll_ || offer.poll != last_poll_) return;
  poll_->turn = std::max(poll_->turn, offer.turn);
  if (++poll_->offers < std::ssize(peers_)) return;
  broadcast({AgreedTurn{poll_->turn, poll_->stop}});
  is_stopping_ = is_stopping_ || !poll_->stop.empty();
  poll_.reset();
}

// Also a stop that is agreed on, since without that rank its turn may never come.
void Coordinator::abandon_poll(int lost) {
  if (!poll_ && !is_stopping_) return;
  broadcast({NoAgreedTurn{root_cause(lost)}});
  poll_.reset();
  is_stopping_ = false;
}

void Coordinator::open(const OpenRequest& asked) {
  if (asked.latest_seen != last_request_) return;
  const Spec& spec = asked.spec;
  requests_[++last_request_] = {
      .goal = spec.goal(),
      .timeout_seconds = std::max(spec.least_timeout_seconds, timeout_seconds_),
      .round_began_at = now_,
      .next_notice_at = now_ + notice_delay(0),
      .reports = std::vector<int>(peers_.size()),
      .done = std::vector<bool>(peers_.size()),
      .payload_of_rank = std::vector<std::uint32_t>(peers_.size())};
  broadcast({NewRequest{spec}, last_request_});
  heed_lost_ranks();
}

void Coordinator::handle(int rank, const Message& message) {
  // A request that has ended may still have messages on their way.
  const auto found = requests_.find(message.request);
  if (found == requests_.end()) return;
  Request& request = found->second;
  const auto pass_on = [&](const std::vector<int>& ranks) {
    RankSet receivers;
    for (const int receiver : ranks) {
      if (receiver < 0 || receiver >= std::ssize(peers_)) {
        throw Error(SK_ERROR_RANKS, "there is no rank {}", receiver);
      }
      receivers.add(receiver);
    }
    send_(receivers, message);
  };
  message.visit(
      [&](const RequestKnown&) {
        if (++request.known_to == std::ssize(peers_)) broadcast(message);
      },
      [&](const RoundReport&) { take_report(rank, message, request); },
      [&](const RoundDecision& decision) {
        ++request.rounds_decided;
        request.round_began_at = now_;
        request.next_notice_at = now_ + notice_delay(0);
        broadcast(message);
        if (decision.is_last) requests_.erase(found);
      },
      [&](const TensorPieces& pieces) { pass_on(pieces.to); },
      [&](const FileCall& call) { pass_on({call.to}); },
      [&](const FileReply& reply) { pass_on({reply.to}); },
      [&](const Failure&) {
        // After its last report a rank has no say: rank 0 may be committing.
        if (rank != 0 && request.done[rank]) return;
        broadcast(message);
        requests_.erase(found);
      },
      [](const auto&) {});
}

void Coordinator::take_report(int rank, const Message& message, Request& request) {
  const auto& report = message.as<RoundReport>();
  ++request.reports[rank];
  request.done[rank] = report.is_last;
  if (report.counts) share_floor(message.request, request, *report.counts);
  auto& payloads = request.payloads;
  request.payload_of_rank[rank] =
      payloads.try_emplace(std::string(message.bytes()), payloads.size()).first->second;
  if (++request.reported < std::ssize(peers_)) return;

  request.reported = 0;
  AllReports all{Names(payloads.size()), request.payload_of_rank};
  while (!payloads.empty()) {
    auto payload = payloads.extract(payloads.begin());
    all.payloads[payload.mapped()] = std::move(payload.key());
  }
  send_({0}, {std::move(all), message.request});
}

void Coordinator::share_floor(std::uint64_t id, Request& request, const Counts& counts) {
  if (!lower_floor(request.floor, counts)) return;
  RankSet unready;
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    if (request.reports[rank] == 0) unready.add(rank);
  }
  send_(unready, {CollectiveFloor{request.floor}, id});
}

void Coordinator::fail(std::uint64_t id, const std::string& message) {
  broadcast({Failure{SK_ERROR_RANKS, message}, id});
  requests_.erase(id);
}

void Coordinator::heed_lost_ranks() {
  if (requests_.empty() && !poll_ && !is_stopping_) return;
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    if (!is_lost(rank)) continue;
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
  broadcast({WaitNotice{fmt::format("has waited {:.0f} s for {}", waited, describe(awaited))}, id});
}

void Coordinator::watch_dropping() {
  const auto is_done = [](const Peer& peer) { return peer.dropped || peer.closing || peer.left; };
  if (!std::ranges::all_of(peers_, is_done)) return;
  RankSet released;
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    Peer& peer = peers_[rank];
    if (peer.dropped && !std::exchange(peer.released, true)) released.add(rank);
  }
  send_(released, {KeeperDropped()});
}

void Coordinator::watch_closing() {
  RankSet closing;
  std::vector<int> working;
  std::optional<std::string> broken;
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    if (is_lost(rank)) {
      if (!broken && !peers_[rank].dismissed) broken = describe_loss(blame(rank));
    } else if (peers_[rank].closing) {
      closing.add(rank);
    } else {
      working.push_back(rank);
    }
  }
  if (closing.empty()) return;
  // With a rank gone no request can succeed, so there is nothing left to stay for.
  has_dismissed_ = has_dismissed_ || working.empty() || broken || stuck_;
  if (has_dismissed_) {
    Dismissal dismissal;
    if (stuck_) {
      dismissal.warning =
          fmt::format("waits no longer: {} is in a collective that a closing rank never entered",
                      describe({*stuck_}));
    } else if (broken) {
      dismissal.warning = "waits no longer: " + *broken;
    }
    RankSet dismissed;
    for (const int rank : closing.list()) {
      if (!std::exchange(peers_[rank].dismissed, true)) dismissed.add(rank);
    }
    send_(dismissed, {dismissal});
    return;
  }
  if (!closing_began_at_) {
    closing_began_at_ = now_;
    next_closing_notice_at_ = now_ + notice_delay(0);
  }
  if (now_ < next_closing_notice_at_) return;
  const double waited = now_ - *closing_began_at_;
  next_closing_notice_at_ = now_ + notice_delay(waited);
  send_(closing,
        {WaitNotice{fmt::format("has waited {:.0f} s for {}", waited, describe(working))}});
}

void Coordinator::broadcast(const Message& message) {
  send_(RankSet::below(static_cast<int>(peers_.size())), message);
}

bool Coordinator::is_lost(int rank) const {
  const Peer& peer = peers_[rank];
  return peer.left || !peer.connected || now_ - peer.heard_at >= kSilenceSeconds ||
         (peer.relay != kNoRelay && peers_[peer.relay].left);
}

// The ranks of a host fall silent with its relay, though not all in the same tick.
int Coordinator::blame(int lost) const {
  const int relay = peers_[lost].relay;
  if (relay == kNoRelay || peers_[lost].left || peers_[lost].is_lost_alone) return lost;
  return is_lost(relay) || now_ - peers_[relay].heard_at >= kSilenceSeconds / 2 ? relay : lost;
}

std::optional<std::string> Coordinator::why_lost(int rank) const {
  if (!is_lost(rank)) return std::nullopt;
  const int blamed = blame(rank);
  return blamed == rank ? describe_loss(rank)
                        : fmt::format("rank {} is out of reach without rank {}", rank, blamed);
}

std::string Coordinator::describe_loss(int rank) const {
  const Peer& peer = peers_[rank];
  if (peer.left) return describe_departure(rank, *peer.left);
  return fmt::format("rank {} stopped answering {:.0f} s ago (last seen at step {}, {})", rank,
                     now_ - peer.heard_at, peer.heartbeat.step, peer.heartbeat.activity);
}

// A rank that was closing has most likely gone because another was lost.
std::string Coordinator::root_cause(int lost) const {
  for (int rank = 0; rank < std::ssize(peers_) && peers_[lost].closing; ++rank) {
    if (is_lost(rank) && !peers_[rank].closing && blame(rank) == rank) return describe_loss(rank);
  }
  return describe_loss(blame(lost));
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
