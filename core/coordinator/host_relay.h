// The ranks of a host other than rank 0's speak to the coordinator through their lowest. Its relay
// gathers what all of them send at about the same time into one packet, in which equal messages are
// one. It knows nothing of sockets or clocks.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "protocol/message.h"

namespace shardkeep {

// For one thread. Each rank's messages keep their order, apart from heartbeats and OpenRequests.
class HostRelay {
 public:
  using SendUp = std::function<void(std::span<const Message>)>;
  // Returns false if the rank is not connected.
  using SendDown = std::function<bool(int rank, const Message&)>;

  HostRelay(const RankSet& ranks, SendUp send_up, SendDown send_down);

  void receive_from_rank(int rank, Message message);
  void receive_from_coordinator(const Message& message);
  // Gives a rank up for good.
  void expel(int rank, const std::string& why);
  // Call at every heartbeat. Nothing is held back for longer.
  void tick(double elapsed_seconds);

  // Its own rank has left, or rank 0 has, and it has passed that on.
  bool is_over() const { return is_over_; }
  // Whether what it has sent last tells of a failure, to a coordinator that may yet hear it.
  bool has_last_words() const { return has_failure_ && silent_seconds_ < kSilenceSeconds; }

 private:
  std::string explain_departure(const std::string& failure) const;
  bool may_hold(const Message& message);
  void hold(int rank, Message message);
  void flush();
  void send_heartbeats();

  const std::vector<int> ranks_;
  const SendUp send_up_;
  const SendDown send_down_;

  std::vector<Message> held_;
  // How many ranks have sent their part of something that all do, by request and kind.
  std::map<std::pair<std::uint64_t, std::size_t>, std::size_t> arrived_;
  std::pair<std::uint64_t, Counts> floor_;  // of the reports for that request
  std::map<int, Message> heartbeats_;       // the latest
  bool has_sent_all_heartbeats_ = false;
  RankSet disconnected_;

  // The coordinator heeds one OpenRequest for each request, so the others wait here for its answer.
  std::uint64_t latest_request_ = 0;
  bool has_asked_to_open_ = false;
  std::map<int, Message> opens_;

  std::optional<std::string> dismissal_;  // the warning with which its own rank was let go
  double silent_seconds_ = 0;
  bool has_failure_ = false;
  bool is_over_ = false;
};

}  // namespace shardkeep
