// A whole job on one thread. The boards, the requests and the coordinator are the product's. What
// would be a thread or a socket is an actor that makes one small move at a time, in a seeded order.
#pragma once

#include <deque>
#include <list>

#include "coordinator/coordinator.h"
#include "readiness/arrival.h"
#include "readiness/board.h"
#include "support/sending.h"
#include "support/support.h"

namespace shardkeep {

// Each takes one rule out of the protocol.
enum class PlantedFault {
  kNone,
  kStepDoesNotWait,        // for the requests that read the rank
  kFloorIsLost,            // so a peer at a gate cannot tell that it has passed the save point
  kLastReportIsNotLast,    // so a rank that is lost after it still fails the request
  kInterruptStopsACommit,  // on rank 0, whose other thread goes on with it
};

class Simulation {
 public:
  Simulation(std::uint64_t seed, PlantedFault fault)
      : dice_(seed), fault_(fault), size_(static_cast<int>(dice_.roll(2, 5))) {
    for (int number = 0; number < size_; ++number) ranks_.emplace_back(number);
    write_scripts();
    for (Rank& rank : ranks_) {
      coordinator_.receive(rank.number, {Welcome()});
      add_actor([&] { return rank.is_alive && run_trainer(rank); });
      add_actor([&] { return rank.is_alive && run_requests(rank); });
      add_actor([&] { return rank.is_alive && deliver_to(rank); });
      add_actor([&] { return ranks_[0].is_alive && deliver_from(rank); });
      add_actor([&] { return notice_loss(rank); });
    }
  }

  // Returns the promise that was broken, or nothing.
  std::string run() {
    const std::int64_t mishap_at = dice_.one_in(2) ? dice_.roll(0, 60 * size_) : -1;
    for (std::int64_t moves = 0; broken_.empty() && move_one(); ++moves) {
      if (moves == mishap_at) cause_mishap(ranks_[dice_.roll(0, size_ - 1)]);
    }
    if (!broken_.empty()) return broken_;
    for (const Rank& rank : ranks_) {
      if (rank.is_alive) return fmt::format("a call never returned on rank {}", rank.number);
    }
    for (const auto& [id, has_succeeded] : outcomes_) {
      if (has_succeeded != committed_.contains(id)) return "ranks got different outcomes";
      if (!has_succeeded && !has_had_mishap_) return "a request failed in a sound job";
    }
    return "";
  }

  std::size_t commits() const { return committed_.size(); }

 private:
  // Returns false if it has to wait.
  using Move = std::function<bool()>;
  static constexpr std::int64_t kHalfUpdated = -1;

  // What a request's own thread keeps.
  struct Work {
    RequestPointer request;
    int rounds_reported = 0;
    int rounds_decided = 0;
    int reads = 0;
    bool is_committing = false;
    bool has_posted_failure = false;
  };

  struct Rank {
    explicit Rank(int number) : number(number), board(number) {
      board.progress.track({"optimizer"}, {});
    }
    Counts counts() const { return {{"world", collectives}}; }

    const int number;
    Board board;
    std::deque<Move> script;
    std::list<Work> work;
    std::deque<Message> incoming;
    std::deque<Message> outgoing;
    std::int64_t weights = 0;  // the step that made them
    std::int64_t collectives = 0;
    bool is_alive = true;
    bool is_missed = false;
    bool is_leaving = false;
    bool is_dismissed = false;
    bool has_lost_coordinator = false;
  };

  // The scripts: simulated_trainer.cpp.
  void write_scripts();
  void add_collective(Rank& rank);
  void add_step(Rank& rank);
  void add_call(Rank& rank, const Spec& spec, bool waits);
  void add_close(Rank& rank);
  void leave(Rank& rank, const std::string& failure);
  bool run_trainer(Rank& rank);
  void cause_mishap(Rank& rank);

  // The agents and the channel: simulated_agent.cpp.
  bool send(int number, const Message& message);
  bool deliver_to(Rank& rank);
  bool deliver_from(Rank& rank);
  bool notice_loss(Rank& rank);
  bool run_requests(Rank& rank);
  bool take_part(Rank& rank, Work& work);
  bool decide(Rank& rank, Work& work);
  bool report(Rank& rank, Work& work, RoundReport head);
  bool give_up(Rank& rank, Work& work);
  bool finish(Work& work, bool has_succeeded);

  // One that is slow moves only now and then, unless nothing else can.
  void add_actor(Move move) { actors_.emplace_back(std::move(move), dice_.one_in(4)); }

  bool move_one() {
    const std::int64_t first = dice_.roll(0, std::ssize(actors_) - 1);
    for (const bool includes_slow : {dice_.one_in(16), true}) {
      for (std::size_t i = 0; i < actors_.size(); ++i) {
        const auto& [move, is_slow] = actors_[(first + i) % actors_.size()];
        if ((is_slow && !includes_slow) || !move()) continue;
        ranks_[(first + i) % actors_.size() * size_ / actors_.size()].board.update();
        return true;
      }
    }
    return false;
  }

  Dice dice_;
  const PlantedFault fault_;
  const int size_;
  std::deque<Rank> ranks_;
  std::vector<std::pair<Move, bool>> actors_;  // equally many for each rank, in their order
  Coordinator coordinator_{
      std::vector<int>(size_),
      {.timeout_seconds = 1},
      one_by_one(size_, [this](int rank, const Message& message) { return send(rank, message); })};

  // By request. The first two stand for the payloads of reports.
  std::map<std::uint64_t, std::map<int, Arrival>> arrivals_;
  std::map<std::uint64_t, std::set<std::int64_t>> copied_weights_;
  std::set<std::uint64_t> committed_;
  std::set<std::pair<std::uint64_t, bool>> outcomes_;
  bool has_had_mishap_ = false;
  std::string broken_;
};

}  // namespace shardkeep
