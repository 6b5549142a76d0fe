// Takes the collectives of a world's groups through the gates of its open keepers.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "shardkeep/gate.h"

namespace shardkeep::detail {

// Thread-safe.
class Gates {
 public:
  // One group's. It lasts as long as its Gates.
  struct OfGroup {
    std::string name;
    std::vector<std::uint32_t> members;
    std::vector<std::pair<std::weak_ptr<sk_keeper>, sk_gate*>> gates;
    // In which a collective of it last stopped: a backward, or else a forward.
    std::pair<int, std::uint64_t> pass;
  };

  struct Call {
    const char* name;
    double timeout_seconds;
    // The program may go on to something that other ranks need before they come to the collective.
    bool may_be_left_running;
  };

  explicit Gates(int rank) : rank_(rank) {}

  void add_keeper(const std::shared_ptr<sk_keeper>& keeper);
  OfGroup& add_group(const std::string& name, std::vector<std::uint32_t> members);

  // From the thread that trains. The collectives of others are not held, but for a backward's.
  void note_trainer() { trainer_ = std::this_thread::get_id(); }
  // No rank saves within a forward or a backward, so there only a group's first collective stops.
  void begin_forward();
  void end_forward() { --forward_depth_; }

  void before_collective(OfGroup& group, const Call& call);
  // For what waits on the host already.
  void count(OfGroup& group, const char* name);
  // The peer is a rank of the group, or negative for any.
  void before_transfer(OfGroup& group, int peer, bool is_send);

 private:
  using Open = std::vector<std::pair<std::shared_ptr<sk_keeper>, sk_gate*>>;

  static void connect(OfGroup& group, const std::shared_ptr<sk_keeper>& keeper);
  static void reach(const Open& gates, const char* name);
  bool is_background() const;
  Open open_gates(OfGroup& group);

  const int rank_;
  std::atomic<std::thread::id> trainer_;
  std::atomic<int> forward_depth_ = 0;
  std::atomic<std::uint64_t> forwards_ = 0;
  std::mutex mutex_;
  std::vector<std::weak_ptr<sk_keeper>> keepers_;
  std::map<std::string, OfGroup> groups_;
};

}  // namespace shardkeep::detail
