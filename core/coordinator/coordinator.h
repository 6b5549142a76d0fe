// The coordinator of the control channel. It puts requests in one order, relays their rounds, and
// knows who is alive, late or closing. It knows nothing of tensors, sockets or clocks.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "coordinator/gate_relay.h"
#include "coordinator/replica_judge.h"
#include "coordinator/routes.h"
#include "coordinator/watchdog.h"
#include "protocol/message.h"

namespace shardkeep {

// For one thread.
class Coordinator {
 public:
  // `hosts` has an entry for each rank, as for GateRelay, and so has `relays`, as for Routes, if
  // there are any.
  Coordinator(const std::vector<int>& hosts, Patience patience, SendToRanks send,
              const std::vector<int>& relays = {});

  // Throws on a message that is malformed.
  void receive(int rank, const Message& message) {
    take(rank, message);
    settle();
  }
  // Its two halves. The second may look at every rank, and once will do for many messages.
  void take(int rank, const Message& message);
  void settle();
  // Gives a rank up for good.
  void expel(int rank, const std::string& why);

  // Call at every heartbeat, after receiving all that has come.
  void tick(double elapsed_seconds);

  JobStatus status() const;

 private:
  struct Peer {
    int relay = kNoRelay;
    bool has_arrived = false;
    bool is_welcomed = false;  // and has said so
    bool connected = true;
    bool is_lost_alone = false;  // while its relay still answered
    bool dropped = false;
    bool released = false;
    bool closing = false;
    bool dismissed = false;
    std::optional<std::string> left;  // why; empty after a normal close
    double heard_at = 0;
    Heartbeat heartbeat;
  };

  struct Request {
    std::string goal;  // what a rank must do to be ready, for messages
    double timeout_seconds = 0;
    double round_began_at = 0;
    double next_notice_at = 0;
    double late_seconds = 0;
    int rounds_decided = 0;
    int known_to = 0;
    std::vector<int> reports;  // by rank
    std::vector<bool> done;    // has made its last report
    Counts floor;
    // Of this round.
    int reported = 0;
    std::unordered_map<std::string, std::uint32_t> payloads;
    std::vector<std::uint32_t> payload_of_rank;
  };

  // Of the turn at which all ranks save.
  struct Poll {
    std::string stop;
    std::int64_t turn = 0;
    int offers = 0;
  };

  void welcome();
  void leave(int rank, const std::string& failure);
  void propose(const std::string& stop);
  void take_offer(const TurnOffer& offer);
  void abandon_poll(int lost);
  void open(const OpenRequest& asked);
  void handle(int rank, const Message& message);
  void take_report(int rank, const Message& message, Request& request);
  void share_floor(std::uint64_t id, Request& request, const Counts& counts);
  void fail(std::uint64_t id, const std::string& message);
  void heed_lost_ranks();
  void watch_request(std::uint64_t id, Request& request, double elapsed_seconds);
  void watch_dropping();
  void watch_closing();
  void broadcast(const Message& message);
  bool is_lost(int rank) const;
  int blame(int lost) const;
  std::optional<std::string> why_lost(int rank) const;
  std::string describe_loss(int rank) const;
  std::string root_cause(int lost) const;
  std::string describe(const std::vector<int>& ranks) const;
  double notice_delay(double waited_seconds) const;

  const double timeout_seconds_;
  const SendToRanks send_;
  Watchdog watchdog_;
  GateRelay gates_;
  ReplicaJudge replicas_;
  double now_ = 0;
  std::vector<Peer> peers_;
  int arrived_ = 0;
  std::vector<std::vector<int>> unwelcomed_;  // in groups, of which the last is the next
  std::vector<int> awaited_;   // of the group before, as far as they have not answered
  bool is_unsettled_ = false;  // a rank has come to close, or has left
  std::uint64_t last_request_ = 0;
  std::map<std::uint64_t, Request> requests_;
  std::optional<Poll> poll_;
  std::uint64_t last_poll_ = 0;
  bool is_stopping_ = false;
  Counts closing_floor_;
  std::optional<int> stuck_;
  bool has_dismissed_ = false;
  std::optional<double> closing_began_at_;
  double next_closing_notice_at_ = 0;
};

}  // namespace shardkeep
