#include "agent/agent.h"
#include "base/thread.h"

namespace shardkeep {

void Agent::on_message(const Message& message) {
  change([&](Board& board) {
    // A rank awaits the outcome of a save even as it leaves.
    const bool is_outcome =
        message.type == MessageType::kFail || message.type == MessageType::kDecision;
    if (coordinator_left_ || (leaving_ && !is_outcome)) return;
    silent_seconds_ = 0;
    coordinator_lost_.reset();
    if (Gate* gate = collectives_.find_gate()) {
      gate->set_coordinator_lost(false);
      if (concerns_gates(message.type)) {
        if (std::optional<Message> answer = gate->receive(message)) post_locked(std::move(*answer));
        return;
      }
    }
    const Json& fields = message.fields;
    switch (message.type) {
      case MessageType::kWelcome:
        is_welcomed_ = true;
        return post_locked({MessageType::kWelcome});
      case MessageType::kAnnounce:
        return on_announce(message);
      case MessageType::kPropose:
        return post_locked(board.schedule.make_offer(message));
      case MessageType::kAgreed:
        return on_agreed(fields);
      case MessageType::kReplicaVerdict:
        replica_verdict_ = fields.get<ReplicaVerdict>();
        return;
      case MessageType::kWarning:
        return probe_->warn(fields.at("text"));
      case MessageType::kDropped:
        is_unneeded_ = true;
        return;
      case MessageType::kFinish:
        dismissed_ = true;
        if (fields.contains("warning")) closing_notices_.push_back(fields.at("warning"));
        return;
      case MessageType::kLeave:
        coordinator_left_ = true;
        return lose_coordinator(fields.at("failure"));
      default:
        break;
    }
    if (message.request != 0) return on_request_message(message);
    if (message.type == MessageType::kNotice) {
      closing_notices_.push_back(fields.at("text").get<std::string>() +
                                 ", which may still need its state");
    } else if (message.type == MessageType::kFloor) {
      probe_->watch_closers(fields.at("counts"));
    }
  });
}

void Agent::on_request_message(const Message& message) {
  const RequestPointer request = board_.find(message.request);
  if (!request || request->finished) return;
  if (message.type == MessageType::kArmed) {
    request->armed = true;
  } else if (message.type == MessageType::kFloor) {
    request->floor = message.fields.at("counts");
  } else if (message.type == MessageType::kFail) {
    request->verdict =
        Error(message.fields.at("code"), "{}", message.fields.at("message").get<std::string>());
    if (!request->failure) request->failure = request->verdict;
  } else if (message.type == MessageType::kNotice) {
    // Not from the request's thread, which may be what is stuck, as in a mount that hangs.
    const std::string text = message.fields.at("text");
    if (request->called) probe_->warn(fmt::format("{} {}", request->spec.title(), text));
  } else if (message.type == MessageType::kFile) {
    request->file_messages.push_back(message);
  } else {
    if (message.type == MessageType::kDecision) board_.note_all_ready(*request);
    request->inbox.push_back(message);
  }
}

void Agent::on_announce(const Message& message) {
  const RequestPointer request = board_.add(message.request, message.fields.at("spec"));
  if (pending_call_ != nullptr && !pending_call_->joined) {
    pending_call_->joined = board_.join(pending_call_->spec, pending_call_->call);
    board_.presence.own = pending_call_->joined;
  }
  if (request->spec.kind == RequestKind::kSave) board_.schedule.note_save();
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

void Agent::on_agreed(const Json& fields) {
  if (fields.contains("failure")) return abandon_schedule(fields.at("failure"));
  const std::string stop = fields.at("stop");
  if (!board_.schedule.agree(fields.at("turn"), stop) || trainer_.rank() != 0) return;
  probe_->warn(fmt::format("{}, so the job will save between two steps and stop", stop));
}

// From here, since a request's own thread may be blocked inside the driver.
void Agent::watch_devices() {
  const std::optional<Error> overdue = requests_watch_->overdue();
  if (!overdue) return;
  const Error error = overdue->within(fmt::format("on rank {}", trainer_.rank()));
  for (const RequestPointer& request : inspect([](const Board& all) { return all.requests(); })) {
    const auto is_reading = [&](const Board&) {
      return request->ready && !request->released && !request->failure;
    };
    if (inspect(is_reading)) fail(*request, error);
  }
}

void Agent::on_tick(double elapsed_seconds) {
  reap();
  watch_devices();
  change([&](Board& board) {
    if (is_welcomed_ && !coordinator_left_) silent_seconds_ += elapsed_seconds;
    if (silent_seconds_ >= kSilenceSeconds && !coordinator_left_) {
      const std::string why = fmt::format("rank 0 stopped answering {:.0f} s ago", silent_seconds_);
      // Rank 0 would report it, were it any other.
      const bool is_news = !coordinator_lost_ && !board.presence.blocked && !board.presence.closing;
      if (is_news && speaks_for_rank_0_ && probe_) {
        probe_->warn(why + ", so the job can neither save nor, most likely, advance");
      }
      lose_coordinator(why);
    }
    Heartbeat heartbeat{board.progress.step(), activity(),
                        board.presence.blocked || board.presence.at_fence};
    if (const Gate* gate = collectives_.find_gate()) heartbeat.gate = gate->last_reached();
    if (probe_) {
      tend_schedule(elapsed_seconds);
      if (auto warning = board.schedule.find_impatience()) probe_->warn(std::move(*warning));
      probe_->complete(heartbeat, elapsed_seconds);
    }
    post_locked({MessageType::kHeartbeat, 0, heartbeat});
  });
}

void Agent::tend_schedule(double elapsed_seconds) {
  std::optional<Message> proposal = board_.schedule.tick(elapsed_seconds);
  if (coordinator_lost_) return abandon_schedule(*coordinator_lost_);
  if (proposal) post_locked(std::move(*proposal));
}

// A launcher ends the survivors of a failed rank with SIGTERM, and they should not keep it waiting.
void Agent::abandon_schedule(const std::string& why) {
  const std::optional<int> signal = board_.schedule.abandon();
  if (!signal || !probe_) return;
  probe_->warn(fmt::format("rank {} got {}, but no step can be saved: {}", trainer_.rank(),
                           signal_name(*signal), why),
               [signal] { SignalCatcher::give_back(*signal); });
}

void Agent::lose_coordinator(const std::string& why) {
  coordinator_lost_ = why;
  if (Gate* gate = collectives_.find_gate()) gate->set_coordinator_lost(true);
  board_.fail_unfinished(Error(SK_ERROR_RANKS, "{}", why));
  abandon_schedule(why);
}

std::string Agent::activity() const {
  for (const RequestPointer& request : board_.requests()) {
    if (!request->written_percent || request->finished) continue;
    const int percent = *request->written_percent;
    return percent == 0 ? "writing" : fmt::format("writing, {}% done", percent);
  }
  if (board_.is_drafting()) return "running its save hooks";
  if (board_.presence.done_training) return "closing";
  if (board_.presence.blocked) return "in a keeper call";
  if (board_.presence.at_fence) return "about to step";
  return board_.progress.is_stepping() ? "in an optimizer step" : "running its script";
}

}  // namespace shardkeep
