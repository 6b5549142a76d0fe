#include "agent/saving.h"

namespace shardkeep {

bool Saving::done() const {
  return agent_->inspect([&](const Board&) { return request_->is_finished(); });
}

std::optional<SaveReport> Saving::report() const {
  return agent_->inspect([&](const Board&) { return request_->stopwatch.report(); });
}

void Saving::wait() const {
  const auto is_finished = [&](const Board&) { return request_->is_finished(); };
  // A wait on another thread says nothing of where the trainer is.
  if (std::this_thread::get_id() != trainer_thread_) {
    while (!agent_->wait_for(std::chrono::seconds(1), is_finished)) continue;
    return throw_if_it_failed(*agent_, *request_);
  }
  TrainerActivity before;
  agent_->change([&](Board& board) {
    before = board.activity;
    if (!request_->is_finished()) {
      board.activity.blocked = true;
      board.activity.own = request_;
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
  throw_if_it_failed(*agent_, *request_);
}

void throw_if_it_failed(Agent& agent, Request& request) {
  const std::optional<Error> outcome = agent.change([&](Board&) {
    request.outcome_seen = request.is_finished();
    return request.outcome;
  });
  if (outcome) throw Error(*outcome);
}

}  // namespace shardkeep
