// The counters of a host's ranks, in memory that they share. It takes no lock, since a rank may be
// stopped or killed at any moment.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <map>
#include <memory>
#include <string>

#include "protocol/waits.h"

namespace shardkeep {

// As Counter, whose members only its own rank writes.
struct SharedCounter {
  std::uint64_t group;
  Members members;
  std::int32_t receiver;
  std::atomic<std::int64_t> count;
  std::atomic<std::int64_t> by_trainer;
  std::atomic<bool> is_waiting;
  std::atomic<std::int64_t> permitted;  // by the coordinator
  std::atomic<std::int64_t> reported;   // to it; kept by the group's first member on the host

  void raise(bool is_background) {
    const std::int64_t raised = ++count;
    if (!is_background) by_trainer.store(raised, std::memory_order_release);
  }
};

// How the other ranks of a host find one's counters.
struct CountersAddress {
  int counters = -1;
  int sign_of_life = -1;
};

// Thread-safe, but for `add` and `connect`. Not for the child of a fork, which lacks the memory.
class SharedCounters {
 public:
  // Equal for processes that can share them.
  static std::string host_identity();

  explicit SharedCounters(int rank);
  ~SharedCounters();
  SharedCounters(const SharedCounters&) = delete;
  SharedCounters& operator=(const SharedCounters&) = delete;

  CountersAddress address() const { return address_; }
  // Once, with all ranks of this host.
  void connect(const std::map<int, CountersAddress>& ranks);
  bool is_on_host(int rank) const { return rows_.contains(rank); }

  SharedCounter& add(std::uint64_t group, Members members, int receiver);
  // Null while that rank has none for the group.
  SharedCounter* find(int rank, std::uint64_t group) const;

  void set_away(bool is_away);
  // For good. To the others it is the same as a death.
  void leave();
  bool has_lost_a_rank() const;

  std::map<int, RankCounters> read_all() const;
  // Lets a rank of this host, or with a negative one all, pass that many collectives.
  void permit(int rank, std::uint64_t group, std::int64_t count);

  // Says yes to at most one rank of the host in each interval.
  bool take_turn_to_ask(std::chrono::microseconds interval);

  // Read the ticket, then look at the counters, then sleep: a `wake` in between is not lost.
  std::uint32_t ticket() const;
  void sleep(std::uint32_t ticket, std::chrono::microseconds at_most);
  void wake();

 private:
  struct Row;
  struct Detach {
    void operator()(void* memory) const;
  };

  Row& own() const { return *rows_.at(rank_); }
  // It has what the host's ranks share.
  Row& first() const { return *rows_.begin()->second; }

  const int rank_;
  CountersAddress address_;
  std::unique_ptr<void, Detach> sign_of_life_;
  std::map<int, std::unique_ptr<Row, Detach>> rows_;
  std::vector<int> signs_of_life_;
};

}  // namespace shardkeep
