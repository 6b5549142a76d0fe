#include "agent/agent.h"

#include <algorithm>

namespace shardkeep {
namespace {

constexpr std::chrono::milliseconds kInterruptInterval{50};
// An exception on its way out of the script waits this long.
constexpr std::chrono::seconds kDecisionPatience{5};
constexpr double kUsualCollectiveTimeoutSeconds = 1800;

// Unless a gate holds it back, a trainer's stream may rightly be in a collective for long.
double patience_with_own_stream(const Trainer& trainer, const Config& config) {
  if (trainer.ranks() == 1 || (trainer.is_gated() && config.gate)) return config.timeout_seconds;
  const double collective = trainer.collective_timeout_seconds();
  return std::max(config.timeout_seconds,
                  collective > 0 ? collective : kUsualCollectiveTimeoutSeconds);
}

bool all_finished(const Board& board) {
  return std::all_of(board.requests().begin(), board.requests().end(),
                     [](const RequestPointer& request) { return request->is_finished(); });
}

}  // namespace

void Agent::connect(JobSetup& terms, const Config& config, Serve serve) {
  const int rank = trainer_.rank();
  speaks_for_rank_0_ = rank == 1 || (terms.home.host == rank && rank != 0);
  relay_ = terms.relays[rank];
  serve_ = std::move(serve);
  shows_progress_ = config.shows_progress;
  trainers_watch_.emplace(patience_with_own_stream(trainer_, config));
  requests_watch_.emplace(config.timeout_seconds);
  if (terms.counters) {
    const bool has_other_hosts = std::ranges::max(terms.gate_hosts) > 0;
    collectives_.set_gate(std::make_unique<Gate>(
        Gate::Settings{rank, trainer_.ranks(), config.gate, has_other_hosts},
        std::move(terms.counters), [this](Message message) { post(std::move(message)); }));
  }
  first_counts_ = collectives_.baseline();
  board_.progress.restart_marks({.baseline = first_counts_});
  board_.schedule = Schedule(config.automatic, trainer_.rank());
  loop_ = SocketLoop::connect(terms.address, trainer_.rank());
  // A relay passes on only the latest.
  if (relay_ == kNoRelay) loop_->set_tick_seconds(terms.heartbeat_seconds);
  probe_ = std::make_unique<TrainerProbe>(trainer_, collectives_, first_counts_,
                                          [this] { post({Stuck()}); });
  const auto on_fault = [this](int, const Error& error) {
    change([&](Board&) {
      const std::string why = error.within("rank 0 sent a malformed message").what();
      post_locked({Farewell{why}});
      coordinator_left_ = true;
      lose_coordinator(why);
    });
  };
  loop_->start("shardkeep-agent", {[this](int, const Message& message) { on_message(message); },
                                   [this](double elapsed) { on_tick(elapsed); }, on_fault});
  const double patience = std::max(config.timeout_seconds, kSilenceSeconds);
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::duration<double>(patience);
  const auto is_answered = [&](const Board&) { return is_welcomed_ || coordinator_left_; };
  wait([&](const Board& board) {
    return is_answered(board) || std::chrono::steady_clock::now() > deadline;
  });
  if (!inspect(is_answered)) {
    throw Error(SK_ERROR_RANKS,
                "not every rank reached rank 0{} within {} s. Set control.interface, and for a "
                "firewall control.port, to what all hosts can reach",
                terms.tcp_endpoint.empty() ? "" : " at " + terms.tcp_endpoint, patience);
  }
}

void Agent::wait(const std::function<bool(const Board&)>& condition) {
  ProgressBar bar(shows_progress_);
  while (!wait_for(kInterruptInterval, condition)) {
    trainer_.check_interrupt();
    if (bar.is_due()) show_progress(bar);
  }
}

// Only the lowest caller shows it, since the ranks of a host share one terminal.
void Agent::show_progress(ProgressBar& bar) {
  std::string label;
  WorkDone work;
  inspect([&](const Board& board) {
    for (const RequestPointer& one : board.requests()) {
      if (!one->work || one->is_finished() || one->callers.front() != trainer_.rank()) continue;
      label = one->copying ? "copying the state" : one->spec.doing();
      work = one->copying.value_or(*one->work);
      return;
    }
  });
  if (!label.empty()) bar.show(label, work);
}

void Agent::wait_for_devices() {
  wait_until_done(timeline().record(), "the work that the script has queued");
}

void Agent::post(Message message) {
  const Lock lock(mutex_);
  post_locked(std::move(message));
}

void Agent::post_locked(Message message) {
  if (loop_ && !coordinator_left_) loop_->post(std::move(message));
}

RequestPointer Agent::call(const Spec& spec, const std::shared_ptr<Call>& call) {
  // It says why another request is opened, so it goes before any warning of that one's.
  const std::string warning = change([&](Board& board) {
    board.begin_call(spec, call);
    return std::exchange(call->warning, "");
  });
  if (!warning.empty()) trainer_.log(SK_LOG_WARNING, fmt::format("{}: {}", spec.title(), warning));
  // The coordinator answers at once or is soon given up, so this needs no interrupt.
  Lock lock(mutex_);
  while (!board_.activity.own) {
    if (coordinator_lost_) {
      board_.drop_unjoined_call();
      throw Error(SK_ERROR_RANKS, "{}", *coordinator_lost_);
    }
    if (std::optional<OpenRequest> open = board_.ask_to_open()) post_locked({std::move(*open)});
    changed_.wait(lock);
  }
  return board_.activity.own;
}

ReplicaVerdict Agent::compare(const Replicas& replicas) {
  post(Message{replicas});
  ReplicaVerdict verdict;
  wait([&](const Board&) {
    const bool has_come = replica_verdict_ && replica_verdict_->optimizer == replicas.optimizer &&
                          replica_verdict_->number == replicas.number;
    if (has_come) verdict = *replica_verdict_;
    return has_come || coordinator_lost_;
  });
  return verdict;
}

Counts Agent::count_transfers() {
  const Gate* gate = collectives_.find_gate();
  const bool has_splits = inspect([](const Board& board) { return !board.splits.names.empty(); });
  return gate != nullptr && has_splits ? gate->transfers() : Counts();
}

bool Agent::fail(Request& request, const Error& error) {
  return change([&](Board&) { return fail_locked(request, error); });
}

bool Agent::fail_locked(Request& request, const Error& error) {
  const bool is_first = !request.failure;
  if (is_first) request.failure = error;
  has_failed_a_request_ = true;
  // The coordinator ignores this if the failure came from it.
  post_locked({Failure::of(*request.failure), request.id});
  return is_first;
}

std::optional<Error> Agent::await_verdict(const Request& request) {
  Lock lock(mutex_);
  changed_.wait_for(lock, std::chrono::duration<double>(kSilenceSeconds), [&] {
    return request.verdict || coordinator_lost_ || (leaving_ && trainer_.rank() != 0);
  });
  return request.verdict;
}

std::optional<Message> Agent::await_decision(const Request& request) {
  const auto find = [&] {
    return std::ranges::find_if(request.inbox, &Message::is<RoundDecision>);
  };
  Lock lock(mutex_);
  changed_.wait_for(lock, kDecisionPatience, [&] {
    return find() != request.inbox.end() || request.verdict || coordinator_lost_;
  });
  return find() != request.inbox.end() ? std::optional(*find()) : std::nullopt;
}

bool Agent::has_lost_coordinator() {
  const Lock lock(mutex_);
  return coordinator_lost_ && !is_relay_lost_;
}

void Agent::stop_reading(const Error& cause) {
  const Error error = cause.within(fmt::format("on rank {}", trainer_.rank()));
  change([&](Board& board) {
    board.activity.leave_call();
    for (const RequestPointer& request : board.requests()) {
      if (request->may_read_state() && !request->failure) request->failure = error;
    }
  });
  Lock lock(mutex_);
  changed_.wait(lock, [&] { return !board_.is_being_read(); });
}

void Agent::give_up(Request& own, const Error& cause) {
  const bool goes_on = change([&](Board&) {
    if (!own.can_be_given_up()) return true;
    fail_locked(own, cause.within(fmt::format("on rank {}", trainer_.rank())));
    return false;
  });
  stop_reading(cause);
  if (goes_on) return;
  Lock lock(mutex_);
  changed_.wait(lock, [&] { return own.is_finished() || own.phase() == Phase::kHandedOver; });
  if (!own.is_finished()) own.finish(own.failure);
}

void Agent::reap() {
  for (std::thread& thread : change([](Board& board) { return board.take_spent(); })) thread.join();
}

std::optional<Due> Agent::take_turn() {
  std::optional<Due> due;
  const auto take = [&](Board& board) {
    tend_schedule(0);
    if (board.schedule.must_wait_for_turn()) return false;
    due = board.schedule.take_turn();
    return true;
  };
  // The other ranks' sockets answer a poll at once, or are soon given up.
  while (!change(take)) {
    wait([](const Board& board) { return !board.schedule.must_wait_for_turn(); });
  }
  return due;
}

void Agent::end_training() {
  timeline().record();
  Counts counts = counts_since(first_counts_, collectives_.count());
  if (Gate* gate = collectives_.find_gate()) gate->set_away();
  change([&](Board& board) {
    board.activity.done_training = true;
    counts.merge(last_counts_);  // of groups that have been destroyed since
    last_counts_ = std::move(counts);
  });
}

void Agent::wait_until_unneeded() {
  Lock lock(mutex_);
  post_locked({KeeperDropped()});
  changed_.wait(lock, [&] { return is_unneeded_ || coordinator_left_ || leaving_; });
}

void Agent::wait_to_close() {
  end_training();
  change([&](Board& board) {
    board.activity.closing = true;
    probe_->look_away();
    post_locked({Closing{last_counts_}});
  });
  bool over = false;
  while (!over) {
    Names notices;
    wait([&](const Board& board) {
      over = (dismissed_ || coordinator_lost_) && all_finished(board);
      notices = std::exchange(closing_notices_, {});
      if (over && !dismissed_) notices.push_back("waits no longer: " + *coordinator_lost_);
      return over || !notices.empty();
    });
    for (const std::string& notice : notices) {
      trainer_.check_interrupt();
      trainer_.log(SK_LOG_WARNING,
                   fmt::format("rank {} is closing, and {}", trainer_.rank(), notice));
    }
  }
}

void Agent::leave(const std::string& failure) {
  std::vector<std::thread> threads;
  std::unique_ptr<TrainerProbe> probe;
  collectives_.leave();
  change([&](Board& board) {
    leaving_ = true;
    board.schedule = {};
    board.fail_unfinished(
        Error(SK_ERROR_RANKS, "rank {} left on an error ({})", trainer_.rank(), failure));
    for (const RequestPointer& request : board.requests()) {
      threads.push_back(std::move(request->thread));
    }
    probe = std::move(probe_);
  });
  probe.reset();
  // Before the farewell, so that a commit that is under way is reported as what it is.
  for (std::thread& thread : threads) {
    if (thread.joinable()) thread.join();
  }
  std::unique_ptr<SocketLoop> loop;
  const Progress::Dropped marks = change([&](Board& board) {
    const bool matters = trainer_.rank() == 0 || !failure.empty() || has_failed_a_request_;
    post_locked({Farewell{failure}});
    loop = std::move(loop_);
    // A relay waits for the farewell of its own rank.
    if (loop && (!matters || coordinator_lost_) && relay_ != trainer_.rank())
      loop->abandon_unsent();
    return board.progress.restart_marks({});
  });
}

}  // namespace shardkeep
