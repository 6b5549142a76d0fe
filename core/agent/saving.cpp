#include "agent/saving.h"

namespace shardkeep {

RequestPointer Saving::last_in_line() const {
  RequestPointer last = request_;
  while (last->is_finished() && last->is_skipped) last = last->successor;
  return last;
}

const std::string& Saving::path() const {
  return agent_->inspect([&](const Board&) { return last_in_line(); })->path;
}

bool Saving::done() const {
  return agent_->inspect([&](const Board&) { return last_in_line()->is_finished(); });
}

std::optional<SaveReport> Saving::report() const {
  return agent_->inspect([&](const Board&) { return request_->stopwatch.report(); });
}

void Saving::wait() const {
  const auto find = [&](const Board&) { return last_in_line(); };
  RequestPointer last;
  for (RequestPointer next; (next = agent_->inspect(find)) != last; last = next)
    wait_for(next, false);
  throw_if_it_failed(*agent_, *last);
}

void Saving::wait_locally() const {
  wait_for(request_, true);
  if (agent_->inspect([&](const Board&) { return request_->is_committed_locally; })) return;
  throw_if_it_failed(*agent_, *request_);
}

void Saving::wait_for(const RequestPointer& request, bool locally) const {
  const auto is_finished = [&](const Board&) {
    return request->is_finished() || (locally && request->is_committed_locally);
  };
  // A wait on another thread says nothing of where the trainer is.
  if (std::this_thread::get_id() != trainer_thread_) {
    while (!agent_->wait_for(std::chrono::seconds(1), is_finished)) continue;
    return;
  }
  TrainerActivity before;
  agent_->change([&](Board& board) {
    before = board.activity;
    if (!request->is_finished()) {
      board.activity.blocked = true;
      board.activity.own = request;
    }
  });
  const auto restore = [&](Board& board) { board.activity = before; };
  try {
    agent_->wait(is_finished);
  } catch (...) {
    agent_->change(restore);
    throw;
  }
  agent_->change(restore);
}

void throw_if_it_failed(Agent& agent, Request& request) {
  const std::optional<Error> outcome = agent.change([&](Board&) {
    request.outcome_seen = request.is_finished();
    return request.outcome;
  });
  if (outcome) throw Error(*outcome);
}

}  // namespace shardkeep
