// The coordinator's part in the gates of a job on several hosts.
//
// A gate usually takes one message from each of its hosts, and one back. If a rank has to wait for
// longer, the relay surveys all hosts' counters, and lets through whom the gate must not hold.
#pragma once

#include <functional>
#include <map>
#include <set>
#include <vector>

#include "protocol/message.h"

namespace shardkeep {

// Plain state, for one thread.
class GateRelay {
 public:
  using Send = std::function<bool(int rank, const Message&)>;

  // `hosts` has, for each rank, the lowest one that it shares its counters with.
  GateRelay(std::vector<int> hosts, Send send);

  // Throws on a message that is malformed.
  void receive(int rank, const Message& message);
  // Ends a survey that some host has not answered.
  void tick();
  // A rank is gone, so no save can succeed, and no gate need hold.
  void set_lifted(bool is_lifted) { is_lifted_ = is_lifted; }

 private:
  struct Group {
    std::int64_t opened = 0;
    std::int64_t members_beyond = 0;
    std::map<int, HostReached> hosts;
  };

  void note_reached(int host, const HostReached& reached);
  void begin_survey();
  void note_counters(int host, HostCounters counters);
  void end_survey();
  void check(const Counter& counter) const;

  const std::vector<int> hosts_;
  const Send send_;
  bool is_lifted_ = false;
  std::map<std::uint64_t, Group> groups_;
  std::map<int, RankCounters> surveyed_;
  std::set<int> unanswered_;  // hosts
  std::map<int, int> speakers_;
};

}  // namespace shardkeep
