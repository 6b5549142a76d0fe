#include "ops/rounds/rounds.h"

#include <algorithm>

#include "agent/take_call.h"
#include "ops/rounds/remote_files.h"
#include "readiness/arrival.h"

namespace shardkeep {
namespace {

using std::chrono::microseconds;

constexpr microseconds kCheckInterval{50'000};
// A collective wakes nobody, so the counts are polled: eagerly at first, since a peer is usually
// close behind.
constexpr microseconds kFirstPoll{100};
constexpr microseconds kSlowestPoll{5'000};

}  // namespace

Rounds::Rounds(Agent& agent, RequestPointer request, bool interruptible)
    : agent_(agent), request_(std::move(request)), interruptible_(interruptible) {}

void Rounds::arrive() {
  wait_until_ready();
  const bool level = agent_.inspect([&](const Board& board) {
    call_ = request_->call;
    mark_ = request_->mark;
    return board.progress.standing(spec().position) == Standing::kLevel;
  });
  Arrival arrival{.has_called = call_ != nullptr};
  if (spec().lacks_gate) arrival.by_trainer = agent_.collectives().count_by_trainer();
  if (level && mark_) {
    arrival.counts =
        call_ ? call_->counts : counts_since(mark_->baseline, agent_.collectives().count());
    if (!call_) arrival.counts.merge(agent_.count_transfers());
    if (!call_ && !trainer().is_gated()) {
      arrival.earlier_places = agent_.timeline().places(mark_->baseline);
    }
  }
  const ArrivalDecision attendance =
      round({.counts = arrival.counts}, arrival,
            [&](const auto& all) { return judge_arrivals(spec(), all); });
  callers_ = attendance.callers.list();
  floor_ = attendance.floor;
  agent_.change([&](Board&) { request_->callers = callers_; });
}

void Rounds::wait_until_ready() {
  const auto is_ready = [&](const Board&) { return request_->has_reached(Phase::kReady); };
  const auto needs_attention = [&](const Board& board) {
    return !request_->is_waiting() ||
           (agent_.collectives().are_counted() && board.depends_on_collectives(*request_));
  };
  for (microseconds pause = kFirstPoll;; pause = std::min(2 * pause, kSlowestPoll)) {
    wait(needs_attention);
    check();
    if (agent_.inspect(is_ready)) return;
    Counts floor;
    const MarkPointer mark = agent_.inspect([&](const Board& board) {
      floor = request_->floor;
      return board.progress.latest_mark();
    });
    Counts counts = agent_.collectives().count_by_trainer();
    counts.merge(agent_.count_transfers());
    Counts unknown;
    if (const Gate* gate = agent_.collectives().find_gate()) {
      unknown = gate->new_groups_with(spec().opener);
      unknown.merge(gate->new_transfers_with(floor));
    }
    agent_.change(
        [&](Board& board) { board.consider_collectives(*request_, mark, counts, unknown); });
    agent_.wait_for(pause, is_ready);
  }
}

void Rounds::await_attachments(const std::string& path, const std::string& draft,
                               bool takes_orders) {
  agent_.change([&](Board&) {
    request_->takes_orders = takes_orders;
    request_->begin_draft(path, draft);
  });
  wait([&](const Board&) { return request_->has_reached(Phase::kAttached); });
  call_ = agent_.inspect([&](const Board&) { return request_->call; });
  decide();
  advance(&Request::note_all_attached);
}

Description Rounds::own_state(const Names& objects) {
  Description state = call_ ? std::move(call_->state) : describe_as_peer(objects);
  served_ = call_ ? call_->samples : take_samples(state.objects);
  agent_.change([&](Board&) { request_->served = served_; });
  return state;
}

// The description may itself queue work, as a state_dict() that clones does. That must follow the
// trainer's, and the copy must follow it.
Description Rounds::describe_as_peer(const Names& objects) {
  const std::uint32_t parts =
      SK_PART_WATCH | SK_PART_STEADY | SK_PART_MOVING | further_parts(trainer(), spec());
  Timeline& timeline = agent_.timeline();
  wait_until_done(mark_->reached, "the optimizer's step");
  wait_until_done(timeline.events_within(mark_->baseline, floor_),
                  "the work that was queued before the call");
  std::optional<DeviceWait> blocked;
  if (timeline.has_devices()) blocked.emplace("a state_dict() of the tracked objects");
  Description state = trainer().describe(parts, mark_->kept, objects, spec().sharded_objects);
  blocked.reset();
  if (trainer().is_gated()) {
    wait_until_done(timeline.record_own_work(state.objects), "the work that state_dict() queued");
  }
  return state;
}

Changes Rounds::report_changes(const State& copied) const {
  return shardkeep::report_changes(*mark_, served_, copied);
}

void Rounds::wait_for_devices_with(const State& destinations) {
  agent_.timeline().add_devices_of(destinations);
  agent_.wait_for_devices();
}

bool Rounds::lacks_last_decision() const {
  return rank() != 0 && !has_a_say_ &&
         !agent_.inspect([&](const Board&) { return request_->verdict.has_value(); });
}

Payload Rounds::await_last_decision() {
  const std::optional<Message> decision = agent_.await_decision(*request_);
  return decision ? decision->payload : nullptr;
}

Payload Rounds::exchange(RoundReport head, Payload report,
                         const std::function<Payload(const AllReports&)>& judge) {
  check();
  const bool is_last = head.is_last;
  agent_.post({std::move(head), request_->id, std::move(report)});
  if (rank() != 0) {
    has_a_say_ = !is_last;
    return receive(&Message::is<RoundDecision>).payload;
  }

  const Message reports = receive(&Message::is<AllReports>);
  check();
  Payload decision;
  try {
    decision = judge(reports.as<AllReports>());
  } catch (...) {
    fail_for_all(current_error());
  }
  agent_.post({RoundDecision{is_last}, request_->id, decision});
  has_a_say_ = !is_last;
  // The echo comes after all data of this round. Nothing can undo the last decision.
  if (!is_last) receive(&Message::is<RoundDecision>);
  return decision;
}

void Rounds::send_pieces(TensorPieces pieces, std::string bytes) {
  agent_.post({std::move(pieces), request_->id, make_payload(std::move(bytes))});
}

std::vector<Message> Rounds::take_pieces() {
  std::vector<Message> taken;
  agent_.change([&](Board&) {
    while (auto message = request_->take(&Message::is<TensorPieces>))
      taken.push_back(std::move(*message));
  });
  return taken;
}

Message Rounds::receive(Request::IsWanted is_wanted) {
  std::optional<Message> received;
  wait([&](const Board&) { return (received = request_->take(is_wanted)).has_value(); });
  return std::move(received).value();
}

std::unique_ptr<Files> Rounds::files_of(int holder) const {
  return make_remote_files(agent_.shared_from_this(), request_, holder, interruptible_);
}

std::unique_ptr<FileServer> Rounds::serve_files(Files& files, std::vector<Path> writable,
                                                Path readable) const {
  return std::make_unique<FileServer>(files, agent_.shared_from_this(), request_,
                                      std::move(writable), std::move(readable));
}

bool Rounds::is_behind(const Request& other) const {
  return other.spec.kind == RequestKind::kSave && !other.is_finished() && other.place_in_line &&
         other.place_in_line < request_->place_in_line;
}

void Rounds::wait_in_line(std::int64_t most_draining) {
  wait([&](const Board& board) {
    std::int64_t draining = 0;
    return std::ranges::all_of(board.requests(), [&](const RequestPointer& other) {
      return !is_behind(*other) || (other->is_committed_locally && ++draining <= most_draining);
    });
  });
}

bool Rounds::is_closing() const {
  return agent_.inspect([](const Board& board) { return board.activity.done_training; });
}

void Rounds::note_committed_locally() {
  agent_.change([&](Board& board) {
    request_->is_committed_locally = true;
    for (const RequestPointer& other : board.requests()) {
      if (is_behind(*other) && !other->successor) other->successor = request_;
    }
  });
}

bool Rounds::wait_to_drain(bool may_be_skipped) {
  bool is_skipped = false;
  wait([&](const Board& board) {
    is_skipped = may_be_skipped && request_->successor;
    const auto is_first = [&](const RequestPointer& other) { return is_behind(*other); };
    return is_skipped || std::ranges::none_of(board.requests(), is_first);
  });
  return is_skipped;
}

// Rank 0 may have heard of the successor first.
void Rounds::note_skipped() {
  wait([&](const Board&) { return request_->successor != nullptr; });
  agent_.change([&](Board&) { request_->is_skipped = true; });
}

void Rounds::wait_for_others(const std::function<bool(const Request&)>& matters) {
  wait([&](const Board& board) {
    return std::none_of(board.requests().begin(), board.requests().end(), [&](const auto& other) {
      return other != request_ && !other->is_finished() && matters(*other);
    });
  });
}

// The condition goes first, so a last decision counts even if rank 0 left right after it.
void Rounds::wait(const std::function<bool(const Board&)>& condition) {
  while (true) {
    bool holds = false;
    std::optional<Error> failure;
    agent_.wait_for(kCheckInterval, [&](const Board& board) {
      holds = condition(board);
      failure = request_->failure;
      return holds || failure;
    });
    if (holds) return;
    if (failure) throw Error(*failure);
    if (interruptible_) trainer().check_interrupt();
  }
}

void Rounds::check() {
  if (auto failure = agent_.inspect([&](const Board&) { return request_->failure; })) {
    throw Error(*failure);
  }
  if (interruptible_) trainer().check_interrupt();
}

void Rounds::advance(void (Request::*transition)()) {
  agent_.change([&](Board&) { std::invoke(transition, *request_); });
}

void Rounds::set_path(const std::string& path) {
  agent_.change([&](Board&) { request_->path = path; });
}

void Rounds::report_work(WorkDone work, std::optional<WorkDone> copying) {
  agent_.inspect([&](const Board&) {
    request_->work = work;
    request_->copying = copying;
  });
}

SaveReport Rounds::stop_stopwatch(std::uint64_t bytes) {
  return agent_.inspect([&](const Board&) {
    request_->stopwatch.stop(bytes);
    return request_->stopwatch.report().value();
  });
}

Metrics Rounds::metrics() const {
  return agent_.inspect([](const Board& board) { return board.metrics; });
}

void Rounds::release() {
  drop_state();
  advance(&Request::release);
}

void Rounds::abandon() {
  drop_state();
  advance(&Request::abandon);
}

// Outside the lock, and before the trainer goes on.
void Rounds::drop_state() {
  agent_.inspect([&](const Board&) {
    call_ = std::move(request_->call);
    mark_ = std::move(request_->mark);
  });
  call_.reset();
  mark_.reset();
}

Error Rounds::fail(const Error& error) {
  const bool is_own =
      agent_.fail(*request_, ranks() > 1 ? error.within(fmt::format("on rank {}", rank())) : error);
  // An error may be only the effect of a failure that this rank has yet to hear of, as when rank 0
  // has removed the staging directory. So that the cause comes first, rank 0 waits before it does.
  // A load removes nothing, and its interrupt must not wait.
  if (has_a_say_ && !interruptible_ && (is_own || rank() == 0)) {
    const std::optional<Error> verdict = agent_.await_verdict(*request_);
    if (verdict && is_own) return *verdict;
  }
  return agent_.inspect([&](const Board&) { return request_->failure.value_or(error); });
}

void Rounds::qualify_outcome(const Error& error) {
  agent_.change([&](Board&) { request_->qualified_outcome = error; });
}

void Rounds::fail_for_all(const Error& error) {
  agent_.fail(*request_, error);
  throw Error(error);
}

void Rounds::finish(const std::optional<Error>& outcome) {
  agent_.change([&](Board&) { request_->finish(outcome); });
}

}  // namespace shardkeep
