#include "agent/agent.h"
#include "base/thread.h"

namespace shardkeep {

void Agent::on_message(const Message& message) {
  change([&](Board& board) {
    // A rank awaits the outcome of a save even as it leaves.
    if (coordinator_left_ || (leaving_ && !message.is<Failure, RoundDecision>())) return;
    relay_silent_seconds_ = 0;
    if (message.is<RelayHere>()) return;
    silent_seconds_ = 0;
    coordinator_lost_.reset();
    if (Gate* gate = collectives_.find_gate()) {
      gate->set_coordinator_lost(false);
      if (message.concerns_gates()) {
        if (std::optional<Message> answer = gate->receive(message)) post_locked(std::move(*answer));
        return;
      }
    }
    message.visit(
        [&](const Welcome&) {
          is_welcomed_ = true;
          post_locked({Welcome()});
        },
        [&](const NewRequest& request) { on_new_request(message.request, request.spec); },
        [&](const TurnPoll& poll) { post_locked({board.schedule.make_offer(poll)}); },
        [&](const AgreedTurn& agreed) { on_agreed(agreed); },
        [&](const NoAgreedTurn& none) { abandon_schedule(none.why); },
        [&](const ReplicaVerdict& verdict) { replica_verdict_ = verdict; },
        [&](const SplitModels& splits) { board.splits = splits; },
        [&](const JobWarning& warning) { probe_->warn(warning.text); },
        [&](const WaitNotice& notice) { on_notice(message.request, notice.text); },
        [&](const CollectiveFloor& floor) {
          message.request == 0 ? probe_->watch_closers(floor.counts) : board.receive(message);
        },
        [&](const KeeperDropped&) { is_unneeded_ = true; },
        [&](const Dismissal& dismissal) {
          dismissed_ = true;
          if (dismissal.warning) closing_notices_.push_back(*dismissal.warning);
        },
        [&](const Farewell& farewell) {
          coordinator_left_ = true;
          // What a relay only passes on says whom it is for.
          lose_coordinator(farewell.failure, relay_ != kNoRelay && message.ranks.empty());
        },
        [&](const auto&) { board.receive(message); });
  });
}

void Agent::on_new_request(std::uint64_t id, const Spec& spec) {
  const RequestPointer request = board_.add(id, spec);
  if (spec.lazy) post_locked({RequestKnown(), id});
  try {
    request->thread = start_thread("shardkeep-serve", [this, request] { serve_(request); });
  } catch (const std::system_error& error) {
    request->failure =
        Error(SK_ERROR_INTERNAL,
              "rank {} cannot start a thread: {}; raise the limit on processes (ulimit -u)",
              trainer_.rank(), error.what());
    request->finish(request->failure);
    post_locked({Failure::of(*request->failure), id});
  }
}

// Not from the request's thread, which may be what is stuck, as in a mount that hangs.
void Agent::on_notice(std::uint64_t id, const std::string& text) {
  if (id == 0)
    return closing_notices_.push_back(
        text +
        ", which may still need its state. If that lasts, see that all ranks make as many steps");
  const RequestPointer request = board_.find(id);
  if (!request || request->is_finished() || !request->is_called()) return;
  probe_->warn(fmt::format("{} {}", request->spec.title(), text));
}

void Agent::on_agreed(const AgreedTurn& agreed) {
  if (!board_.schedule.agree(agreed) || trainer_.rank() != 0) return;
  probe_->warn(fmt::format("{}, so the job will save between two steps and stop", agreed.stop));
}

// From here, since a request's own thread may be blocked inside the driver.
void Agent::watch_devices() {
  const std::optional<Error> overdue = requests_watch_->overdue();
  if (!overdue) return;
  const Error error = overdue->within(fmt::format("on rank {}", trainer_.rank()));
  for (const RequestPointer& request : inspect([](const Board& all) { return all.requests(); })) {
    const auto is_reading = [&](const Board&) {
      return request->may_read_state() && !request->failure;
    };
    if (inspect(is_reading)) fail(*request, error);
  }
}

void Agent::on_tick(double elapsed_seconds) {
  reap();
  watch_devices();
  change([&](Board& board) {
    relay_silent_seconds_ += elapsed_seconds;
    if (is_welcomed_ && !coordinator_left_) silent_seconds_ += elapsed_seconds;
    if (silent_seconds_ >= kSilenceSeconds && !coordinator_left_) {
      const bool is_the_relays = relay_ != kNoRelay && relay_silent_seconds_ >= kSilenceSeconds / 2;
      const std::string why = fmt::format("rank {} stopped answering {:.0f} s ago",
                                          is_the_relays ? relay_ : 0, silent_seconds_);
      // Rank 0 would report it, were it any other.
      const bool is_news = !coordinator_lost_ && !board.activity.blocked && !board.activity.closing;
      if (is_news && speaks_for_rank_0_ && probe_) {
        probe_->warn(why + ", so the job can neither save nor, most likely, advance");
      }
      lose_coordinator(why, is_the_relays);
    }
    Heartbeat heartbeat{board.progress.step(), activity(),
                        board.activity.blocked || board.activity.at_fence};
    if (const Gate* gate = collectives_.find_gate()) heartbeat.gate = gate->last_reached();
    if (probe_) {
      tend_schedule(elapsed_seconds);
      if (auto warning = board.schedule.find_impatience()) probe_->warn(std::move(*warning));
      probe_->complete(heartbeat, elapsed_seconds);
    }
    post_locked({std::move(heartbeat)});
  });
}

void Agent::tend_schedule(double elapsed_seconds) {
  std::optional<SaveProposal> proposal = board_.schedule.tick(elapsed_seconds);
  if (coordinator_lost_) return abandon_schedule(*coordinator_lost_);
  if (proposal) post_locked({std::move(*proposal)});
}

// A launcher ends the survivors of a failed rank with SIGTERM, and they should not keep it waiting.
void Agent::abandon_schedule(const std::string& why) {
  const std::optional<int> signal = board_.schedule.abandon();
  if (!signal || !probe_) return;
  probe_->warn(fmt::format("rank {} got {}, but no step can be saved: {}", trainer_.rank(),
                           signal_name(*signal), why),
               [signal] { SignalCatcher::give_back(*signal); });
}

void Agent::lose_coordinator(const std::string& why, bool is_the_relays_fault) {
  coordinator_lost_ = why;
  is_relay_lost_ = is_the_relays_fault;
  if (Gate* gate = collectives_.find_gate()) gate->set_coordinator_lost(true);
  board_.fail_unfinished(Error(SK_ERROR_RANKS, "{}", why));
  abandon_schedule(why);
}

std::string Agent::activity() const {
  for (const RequestPointer& request : board_.requests()) {
    if (request->spec.kind != RequestKind::kSave || !request->work || request->is_finished())
      continue;
    const int percent = request->work->percent();
    if (percent == 100) return "syncing, committing or removing old checkpoints";
    return percent == 0 ? "writing" : fmt::format("writing, {}% done", percent);
  }
  if (board_.is_drafting()) return "writing the checkpoint's other files";
  if (board_.activity.done_training) return "closing";
  if (board_.activity.blocked) return "in a call of Shardkeep";
  if (board_.activity.at_fence) return "about to step";
  return board_.progress.is_stepping() ? "in an optimizer step" : "running its script";
}

}  // namespace shardkeep
