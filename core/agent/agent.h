// One rank's end of the control channel: where the trainer's thread, the socket's thread and the
// requests' threads meet. agent_events.cpp has what runs on the socket's thread.
#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "agent/bootstrap.h"
#include "net/socket_loop.h"
#include "readiness/board.h"
#include "trainer/collectives.h"
#include "trainer/probe.h"

namespace shardkeep {

class Agent : public std::enable_shared_from_this<Agent> {
 public:
  using Lock = std::unique_lock<std::mutex>;
  // Plays this rank's part in a request, on a thread of its own.
  using Serve = std::function<void(const RequestPointer&)>;

  explicit Agent(const Trainer& trainer) : trainer_(trainer), board_(trainer.rank()) {}

  // Returns once the coordinator has heard from every rank.
  void connect(JobSetup& terms, const Config& config, Serve serve);

  const Trainer& trainer() const { return trainer_; }
  Collectives& collectives() { return collectives_; }
  Timeline& timeline() { return collectives_.timeline(); }
  // The deadlines for waits on a device, once it is connected.
  DeviceWatch& trainers_watch() { return trainers_watch_.value(); }
  DeviceWatch& requests_watch() { return requests_watch_.value(); }
  // On the trainer's thread: waits until the devices have done what it has queued.
  void wait_for_devices();

  // Runs `action(board)` under the lock, then lets everyone see the change.
  template <typename Action>
  auto change(const Action& action) {
    const Lock lock(mutex_);
    const Settle settle{*this};
    return action(board_);
  }

  template <typename Action>
  auto inspect(const Action& action) {
    const Lock lock(mutex_);
    return action(std::as_const(board_));
  }

  // Waits, at most for `patience`, until `condition(board)` holds, and says whether it does.
  template <typename Condition>
  bool wait_for(std::chrono::microseconds patience, const Condition& condition) {
    Lock lock(mutex_);
    return changed_.wait_for(lock, patience, [&] { return condition(std::as_const(board_)); });
  }

  // The trainer's wait, which its interrupt ends with an Error. A long one shows a progress bar.
  void wait(const std::function<bool(const Board&)>& condition);

  void post(Message message);

  // Makes this rank a caller of the request that `spec` asks for, opening one if there is none.
  RequestPointer call(const Spec& spec, const std::shared_ptr<Call>& call);

  // Waits briefly for the other ranks' too. Without a coordinator nothing is found.
  ReplicaVerdict compare(const Replicas& replicas);

  // In a job with a split model, whose ranks wait for each other in those and not in collectives.
  // Elsewhere a send may well be left running before the save point.
  Counts count_transfers();

  // Ends a request on every rank, unless it has failed already. Says whether it had not.
  bool fail(Request& request, const Error& error);
  // For a request that has failed. There is none if the coordinator is out of reach.
  std::optional<Error> await_verdict(const Request& request);
  // For one that has failed only here: waits briefly for rank 0's decision, or a verdict.
  std::optional<Message> await_decision(const Request& request);
  // Not if only this host's relay is lost, since rank 0 then goes on.
  bool has_lost_coordinator();

  // For a trainer that stops waiting: fails the requests that may still read this rank, and waits
  // until they do not.
  void stop_reading(const Error& cause);
  // Likewise for its own request too, unless that is too far on, and waits until it is finished.
  void give_up(Request& own, const Error& cause);

  // Uses this rank's turn to save unasked, if it has one, once any poll for that is over.
  std::optional<Due> take_turn();

  // From now until its next fence, this rank counts as past any save point.
  void end_training();

  // For any thread: says that this rank will open no more requests of its own accord, and waits
  // until all have said so or are closing, or it has left.
  void wait_until_unneeded();

  // Serves the others until they close too, or one is lost, and all requests are over.
  void wait_to_close();

  // Fails the pending requests and disconnects. `failure` is empty after wait_to_close.
  void leave(const std::string& failure);

 private:
  struct Settle {
    Agent& agent;
    // NOLINTNEXTLINE(bugprone-exception-escape): only a broken protocol throws, which is fatal.
    ~Settle() {
      agent.board_.update();
      agent.changed_.notify_all();
    }
  };

  void show_progress(ProgressBar& bar);
  void reap();
  void on_message(const Message& message);
  void on_new_request(std::uint64_t id, const Spec& spec);
  void on_notice(std::uint64_t id, const std::string& text);
  void on_agreed(const AgreedTurn& agreed);
  void tend_schedule(double elapsed_seconds);
  void abandon_schedule(const std::string& why);
  void watch_devices();
  void on_tick(double elapsed_seconds);
  void lose_coordinator(const std::string& why, bool is_the_relays_fault = false);
  bool fail_locked(Request& request, const Error& error);
  void post_locked(Message message);
  std::string activity() const;

  const Trainer trainer_;
  Collectives collectives_{trainer_};
  std::optional<DeviceWatch> trainers_watch_;
  std::optional<DeviceWatch> requests_watch_;
  Serve serve_;
  Counts first_counts_;
  int relay_ = kNoRelay;
  bool shows_progress_ = false;
  bool speaks_for_rank_0_ = false;  // once that is lost, perhaps with its whole host

  std::mutex mutex_;
  std::condition_variable changed_;
  Board board_;
  std::optional<ReplicaVerdict> replica_verdict_;  // the latest
  bool is_welcomed_ = false;
  double silent_seconds_ = 0;
  double relay_silent_seconds_ = 0;
  bool coordinator_left_ = false;
  std::optional<std::string> coordinator_lost_;  // why; cleared if a silent one speaks again
  bool is_relay_lost_ = false;                   // which is then the reason
  bool dismissed_ = false;
  bool is_unneeded_ = false;
  bool leaving_ = false;
  bool has_failed_a_request_ = false;
  Names closing_notices_;
  Counts last_counts_;
  std::unique_ptr<TrainerProbe> probe_;
  std::unique_ptr<SocketLoop> loop_;
};

}  // namespace shardkeep
