// Holds a rank on the host until every member of a collective's group has reached it too. Nothing
// that the rank has queued can then be stuck behind another rank's save. docs/internals/gate.md
// says why that matters, and sdk/include/shardkeep/gate.h what a trainer does for it.
#pragma once

#include <condition_variable>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "gate/shared_counters.h"
#include "protocol/counts.h"
#include "protocol/heartbeat.h"
#include "protocol/message.h"

namespace shardkeep {

// Thread-safe. It calls `post` with no lock held.
class Gate {
 public:
  // Lasts as long as its gate.
  struct Group {
    std::string name;  // empty for transfers
    std::vector<int> members;
    SharedCounter* own = nullptr;
    // The members on this host, each with its counter once it has one.
    std::vector<std::pair<int, SharedCounter*>> here;
    std::string collective;  // the last that was reached
    std::string direction;   // of transfers between two given ranks, such as "0>1"
  };

  struct Settings {
    int rank = 0;
    int ranks = 1;
    bool holds = true;  // control.gate. Otherwise it only counts.
    bool has_other_hosts = false;
  };

  Gate(Settings settings, std::unique_ptr<SharedCounters> counters,
       std::function<void(Message)> post);

  bool holds() const { return settings_.holds; }
  static bool always_holds(const std::string& group) { return group.starts_with('@'); }

  // The same name and members give the same group.
  Group& group(const std::string& name, std::vector<int> members);

  // Counts a collective, and says whether it may be queued at once.
  bool reach(Group& group, const std::string& collective);
  // Until it may, which is false after `seconds`. `check` is called now and then, and may throw.
  bool wait(Group& group, double seconds, const std::function<void()>& check);
  // "barrier on group '0', which rank 2 has not reached", for a wait that has ended so.
  std::string explain_wait(Group& group);
  // Takes back a collective that was reached and will not be queued.
  void withdraw(Group& group);
  // Counts a collective that is not held.
  static void bypass(Group& group, bool is_background) { group.own->raise(is_background); }
  // A negative sender stands for any.
  void note_transfer(int sender, int receiver, bool is_background);

  // By group: all that this rank has reached, or those up to the last of the trainer's own thread.
  Counts counts(bool by_trainer) const;
  // Zeros for the groups with that member whose first collective this rank has reached: the other
  // may not have made them yet, and so lacks them in its own counts.
  Counts new_groups_with(int member) const;
  // The trainer's sends and receives by direction, which both ends count alike, and an entry that
  // says whose these are.
  Counts transfers() const;
  // Zeros for the directions in which the other end is among `others`, and has had no transfer.
  Counts new_transfers_with(const Counts& others) const;
  // This rank waits for any member that has not, at the gate or, if let through, beyond it.
  std::optional<GateWait> last_reached() const;

  // No one waits for this rank until it reaches a collective again.
  void set_away() { counters_->set_away(true); }
  // From now on no gate of the job holds.
  void leave();
  // While it is, no permit can come from it.
  void set_coordinator_lost(bool is_lost);

  // From the coordinator. Returns the answer to post, if any.
  std::optional<Message> receive(const Message& message);

 private:
  using Lock = std::unique_lock<std::mutex>;

  Group& find_or_add(const std::string& identity, const std::string& name, std::vector<int> members,
                     int receiver);
  bool holds(const Group& group) const { return holds() || always_holds(group.name); }
  bool is_open(Group& group);
  bool must_not_hold(const Group& group) const;
  static Counter counter_of(const Group& group);

  const Settings settings_;
  const std::unique_ptr<SharedCounters> counters_;
  const std::function<void(Message)> post_;
  std::atomic<bool> has_left_ = false;
  std::atomic<bool> is_coordinator_lost_ = false;

  mutable std::mutex mutex_;
  std::map<std::uint64_t, Group> groups_;
  std::optional<GateWait> last_;
  std::condition_variable answered_;
  std::optional<std::vector<int>> missing_;  // the coordinator's answer
};

}  // namespace shardkeep
