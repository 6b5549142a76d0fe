#include "keeper/agent.h"

#include <algorithm>

#include "base/thread.h"

namespace shardkeep {
namespace {

constexpr std::chrono::milliseconds kInterruptInterval{50};
constexpr std::chrono::milliseconds kWatchInterval{250};

bool all_finished(const Board& board) {
  return std::all_of(board.requests().begin(), board.requests().end(),
                     [](const RequestPointer& request) { return request->finished; });
}

void fail_unfinished(const Board& board, const Error& error) {
  for (const RequestPointer& request : board.requests()) {
    if (!request->finished && !request->failure) request->failure = error;
  }
}

}  // namespace

void Agent::connect(const Address& address, double timeout_seconds, Serve serve) {
  serve_ = std::move(serve);
  first_counts_ = trainer_.count_collectives();
  board_.progress.restart_marks({.baseline = first_counts_});
  loop_ = SocketLoop::connect(address, trainer_.rank());
  loop_->start("shardkeep-agent", {[this](int, const Message& message) { on_message(message); },
                                   [this](double elapsed) { on_tick(elapsed); }});
  const double patience = std::max(timeout_seconds, kSilenceSeconds);
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::duration<double>(patience);
  wait([&](const Board&) { return greeted_ || std::chrono::steady_clock::now() > deadline; });
  if (!inspect([&](const Board&) { return greeted_; })) {
    throw Error(SK_ERROR_RANKS,
                "not every rank reached rank 0's control channel within {} s; all ranks must share "
                "one host and one network namespace",
                patience);
  }
}

void Agent::wait(const std::function<bool(const Board&)>& condition) {
  while (!wait_for(kInterruptInterval, condition)) trainer_.check_interrupt();
}

void Agent::wait_for_devices() {
  wait_until_done(timeline_.record(), [&] { trainer_.check_interrupt(); });
}

void Agent::post(Message message) {
  const Lock lock(mutex_);
  post_locked(std::move(message));
}

void Agent::post_locked(Message message) {
  if (loop_ && !coordinator_left_) loop_->post(std::move(message));
}

RequestPointer Agent::call(const Spec& spec, const std::shared_ptr<Call>& call) {
  PendingCall pending{spec, call, nullptr};
  std::optional<std::uint64_t> asked_after;
  std::optional<std::string> lost;
  change([&](Board& board) {
    pending.joined = board.join(spec, call);
    board.presence.own = pending.joined;
    board.presence.blocked = !spec.lazy;
    pending_call_ = &pending;
  });
  // The coordinator answers at once or is soon given up, so this needs no interrupt.
  const auto is_settled = [&](const Board& board) {
    if (pending.joined || coordinator_lost_) {
      lost = coordinator_lost_;
      pending_call_ = nullptr;
      return true;
    }
    if (std::exchange(asked_after, board.last_id()) != board.last_id()) {
      Spec opened = spec;
      opened.repeats = call->repeats;
      post_locked({MessageType::kOpen,
                   0,
                   {{"seen", board.last_id()}, {"goal", spec.goal()}, {"spec", opened}}});
    }
    return false;
  };
  while (!wait_for(kInterruptInterval, is_settled)) continue;
  if (!pending.joined) throw Error(SK_ERROR_RANKS, "{}", lost.value_or(""));
  return pending.joined;
}

void Agent::fail(Request& request, const Error& error) {
  change([&](Board&) {
    if (!request.failure) request.failure = error;
    has_failed_a_request_ = true;
    // The coordinator ignores this if the failure came from it.
    post_locked({MessageType::kFail,
                 request.id,
                 {{"code", request.failure->code()}, {"message", request.failure->what()}}});
  });
}

void Agent::stop_reading(const Error& cause) {
  const Error error = cause.within(fmt::format("on rank {}", trainer_.rank()));
  change([&](Board& board) {
    board.presence.leave_call();
    for (const RequestPointer& request : board.requests()) {
      if (request->ready && !request->released && !request->failure) request->failure = error;
    }
  });
  Lock lock(mutex_);
  changed_.wait(lock, [&] { return !board_.is_being_read(); });
}

void Agent::give_up(Request& own, const Error& cause) {
  fail(own, cause.within(fmt::format("on rank {}", trainer_.rank())));
  stop_reading(cause);
  Lock lock(mutex_);
  changed_.wait(lock, [&] { return own.finished || own.handed_over; });
  own.finished = true;
}

void Agent::reap() {
  for (std::thread& thread : change([](Board& board) { return board.take_spent(); })) thread.join();
}

void Agent::end_training() {
  timeline_.record();
  Counts counts = counts_since(first_counts_, trainer_.count_collectives());
  change([&](Board& board) {
    board.presence.done_training = true;
    counts.merge(last_counts_);  // of groups that have been destroyed since
    last_counts_ = std::move(counts);
  });
}

void Agent::wait_to_close() {
  end_training();
  change([&](Board& board) {
    board.presence.closing = true;
    post_locked({MessageType::kClosing, 0, {{"counts", last_counts_}}});
  });
  bool over = false;
  while (!over) {
    Names notices;
    wait([&](const Board& board) {
      over = (dismissed_ || coordinator_lost_) && all_finished(board);
      notices = std::exchange(closing_notices_, {});
      return over || !notices.empty();
    });
    for (const std::string& notice : notices) {
      trainer_.log(SK_LOG_WARNING,
                   fmt::format("rank {} is closing, and {}", trainer_.rank(), notice));
    }
  }
}

void Agent::leave(const std::string& failure) {
  std::vector<std::thread> threads;
  change([&](Board& board) {
    leaving_ = true;
    fail_unfinished(
        board, Error(SK_ERROR_RANKS, "rank {} left on an error ({})", trainer_.rank(), failure));
    for (const RequestPointer& request : board.requests()) {
      threads.push_back(std::move(request->thread));
    }
    threads.push_back(std::move(closers_watch_));
  });
  // Before the farewell, so that a commit that is under way is reported as what it is.
  for (std::thread& thread : threads) {
    if (thread.joinable()) thread.join();
  }
  std::unique_ptr<SocketLoop> loop;
  const Progress::Dropped marks = change([&](Board& board) {
    const bool matters = trainer_.rank() == 0 || !failure.empty() || has_failed_a_request_;
    post_locked({MessageType::kLeave, 0, {{"failure", failure}}});
    loop = std::move(loop_);
    if (loop && (!matters || coordinator_lost_)) loop->abandon_unsent();
    return board.progress.restart_marks({});
  });
}

void Agent::on_message(const Message& message) {
  change([&](Board& board) {
    if (leaving_ || coordinator_left_) return;
    greeted_ = true;
    silent_seconds_ = 0;
    coordinator_lost_.reset();
    switch (message.type) {
      case MessageType::kAnnounce:
        return on_announce(message);
      case MessageType::kFinish:
        dismissed_ = true;
        if (message.fields.contains("warning"))
          closing_notices_.push_back(message.fields.at("warning"));
        return;
      case MessageType::kLeave:
        coordinator_left_ = true;
        return lose_coordinator(message.fields.at("failure"));
      default:
        break;
    }
    if (message.type == MessageType::kNotice && message.request == 0) {
      return closing_notices_.push_back(message.fields.at("text").get<std::string>() +
                                        ", which may still need its state");
    }
    if (message.type == MessageType::kFloor && message.request == 0) {
      closers_floor_ = message.fields.at("counts");
      if (closers_watch_.joinable() || !trainer_.counts_collectives()) return;
      closers_watch_ = start_thread("shardkeep-watch", [this] { watch_closers(); });
      return;
    }
    const RequestPointer request = board.find(message.request);
    if (!request || request->finished) return;
    if (message.type == MessageType::kArmed) {
      request->armed = true;
    } else if (message.type == MessageType::kFloor) {
      request->floor = message.fields.at("counts");
    } else if (message.type == MessageType::kFail) {
      if (request->failure) return;
      request->failure =
          Error(message.fields.at("code"), "{}", message.fields.at("message").get<std::string>());
    } else {
      request->all_ready = request->all_ready || message.type == MessageType::kDecision;
      request->inbox.push_back(message);
    }
  });
}

void Agent::on_announce(const Message& message) {
  const RequestPointer request = board_.add(message.request, message.fields.at("spec"));
  if (pending_call_ != nullptr && !pending_call_->joined) {
    pending_call_->joined = board_.join(pending_call_->spec, pending_call_->call);
    board_.presence.own = pending_call_->joined;
  }
  if (request->spec.lazy) post_locked({MessageType::kArmed, request->id});
  try {
    request->thread = start_thread("shardkeep-serve", [this, request] { serve_(request); });
  } catch (const std::system_error& error) {
    request->failure = request->outcome = Error(
        SK_ERROR_INTERNAL, "rank {} cannot start a thread: {}", trainer_.rank(), error.what());
    request->released = request->finished = true;
    post_locked({MessageType::kFail,
                 request->id,
                 {{"code", SK_ERROR_INTERNAL}, {"message", request->failure->what()}}});
  }
}

// A rank that leaves its loop early would wait for one that waits for it in a collective.
void Agent::watch_closers() {
  const auto is_over = [&](const Board& board) { return leaving_ || board.presence.closing; };
  try {
    while (!wait_for(kWatchInterval, is_over)) {
      const Counts counts = counts_since(first_counts_, trainer_.count_collectives());
      if (inspect([&](const Board&) { return goes_beyond(counts, closers_floor_); })) {
        return post({MessageType::kStuck});
      }
    }
  } catch (...) {
    trainer_.log(SK_LOG_WARNING, current_error().within("cannot count collectives").what());
  }
}

void Agent::on_tick(double elapsed_seconds) {
  reap();
  change([&](Board& board) {
    if (coordinator_left_) return;
    if (greeted_) silent_seconds_ += elapsed_seconds;
    if (silent_seconds_ >= kSilenceSeconds) {
      lose_coordinator(fmt::format("rank 0 stopped answering {:.0f} s ago", silent_seconds_));
    }
    const bool busy = board.presence.blocked || board.presence.at_fence;
    post_locked({MessageType::kHeartbeat,
                 0,
                 {{"step", board.progress.step()}, {"activity", activity()}, {"busy", busy}}});
  });
}

void Agent::lose_coordinator(const std::string& why) {
  coordinator_lost_ = why;
  fail_unfinished(board_, Error(SK_ERROR_RANKS, "{}", why));
}

std::string Agent::activity() const {
  for (const RequestPointer& request : board_.requests()) {
    if (request->writing && !request->finished) return "writing";
  }
  if (board_.is_drafting()) return "running its save hooks";
  if (board_.presence.done_training) return "closing";
  if (board_.presence.blocked) return "in a keeper call";
  return board_.progress.is_stepping() ? "in an optimizer step" : "running its script";
}

}  // namespace shardkeep
