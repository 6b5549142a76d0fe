// The simulation's channel, and its requests, which go through the rounds of a save.
#include "readiness/simulation.h"

namespace shardkeep {

bool Simulation::send(int number, const Message& message) {
  const bool is_lost = fault_ == PlantedFault::kFloorIsLost && message.is<CollectiveFloor>();
  if (!is_lost && !message.is<StillHere>()) ranks_[number].incoming.push_back(message);
  return ranks_[number].is_alive;
}

bool Simulation::deliver_to(Rank& rank) {
  if (rank.incoming.empty()) return false;
  const Message message = std::move(rank.incoming.front());
  rank.incoming.pop_front();
  if (rank.has_lost_coordinator || (rank.is_leaving && !message.is<Failure, RoundDecision>())) {
    return true;
  }
  message.visit(
      [&](const NewRequest& request) {
        rank.work.push_back({rank.board.add(message.request, request.spec)});
        if (request.spec.lazy) rank.outgoing.push_back({RequestKnown(), message.request});
      },
      [&](const Dismissal&) { rank.is_dismissed = true; },
      [&](const auto&) { rank.board.receive(message); });
  return true;
}

bool Simulation::deliver_from(Rank& rank) {
  if (rank.outgoing.empty()) return false;
  const Message message = std::move(rank.outgoing.front());
  rank.outgoing.pop_front();
  coordinator_.receive(rank.number, message);
  rank.is_missed = false;
  return true;
}

// By a rank, of the coordinator; or by the coordinator, of that rank. No time passes, so no
// deadline can end a wait that would otherwise last for good.
bool Simulation::notice_loss(Rank& rank) {
  if (!ranks_[0].is_alive) {
    if (!rank.incoming.empty() || std::exchange(rank.has_lost_coordinator, true)) return false;
    rank.board.fail_unfinished(Error(SK_ERROR_RANKS, "rank 0 is gone"));
    return true;
  }
  if (rank.is_alive || std::exchange(rank.is_missed, true)) return false;
  coordinator_.tick(0);
  return true;
}

bool Simulation::run_requests(Rank& rank) {
  if (rank.work.size() > 1 && dice_.one_in(2)) {
    rank.work.splice(rank.work.end(), rank.work, rank.work.begin());
  }
  for (auto work = rank.work.begin(); work != rank.work.end(); ++work) {
    if (!take_part(rank, *work)) continue;
    if (work->request->is_finished()) rank.work.erase(work);
    rank.board.take_spent();
    return true;
  }
  return false;
}

bool Simulation::take_part(Rank& rank, Work& work) {
  Request& request = *work.request;
  // A gather leaves nothing on disk, so for one that is interrupted the call's failure is all.
  if (work.is_committing && (request.spec.kind == RequestKind::kSave || !request.failure)) {
    committed_.insert(request.id);
    if (copied_weights_[request.id] != std::set{request.spec.step}) broken_ = "a save mixes steps";
    rank.outgoing.push_back({RoundDecision{true}, request.id});
    return finish(work, true);
  }
  if (work.rounds_reported > work.rounds_decided) {
    if (const std::optional<Message> decision = request.take(&Message::is<RoundDecision>)) {
      if (++work.rounds_decided == 2) request.note_all_copied();
      return !decision->as<RoundDecision>().is_last || finish(work, true);
    }
    return request.failure ? give_up(rank, work) : rank.number == 0 && decide(rank, work);
  }
  if (request.failure) return give_up(rank, work);

  const MarkPointer mark = rank.board.progress.latest_mark();
  switch (request.phase()) {
    case Phase::kWaiting:
      rank.board.consider_collectives(request, mark, rank.counts(), {});
      return !request.is_waiting();
    case Phase::kReady: {
      const Counts counts =
          request.call ? request.call->counts : counts_since(mark->baseline, rank.counts());
      arrivals_[request.id][rank.number] = {request.call != nullptr, counts};
      return report(rank, work, {.counts = counts});
    }
    case Phase::kAllReady:
      // In two parts, between which a step might begin.
      copied_weights_[request.id].insert(rank.weights);
      if (++work.reads == 2) request.release();
      return true;
    default:
      return report(rank, work,
                    {.is_last = request.phase() == Phase::kCopied &&
                                fault_ != PlantedFault::kLastReportIsNotLast});
  }
}

bool Simulation::report(Rank& rank, Work& work, RoundReport head) {
  rank.outgoing.push_back({std::move(head), work.request->id});
  ++work.rounds_reported;
  return true;
}

bool Simulation::decide(Rank& rank, Work& work) {
  Request& request = *work.request;
  if (!request.take(&Message::is<AllReports>)) return false;
  if (work.rounds_reported == 1) {
    std::vector<Arrival> all;
    for (const auto& [number, arrival] : arrivals_[request.id]) all.push_back(arrival);
    try {
      judge_arrivals(request.spec, all);
    } catch (const Error& error) {
      request.failure = error;
      return true;
    }
  }
  work.is_committing = work.rounds_reported == 3;
  if (!work.is_committing) rank.outgoing.push_back({RoundDecision(), request.id});
  return true;
}

bool Simulation::give_up(Rank& rank, Work& work) {
  Request& request = *work.request;
  if (!std::exchange(work.has_posted_failure, true)) {
    rank.outgoing.push_back({Failure::of(request.failure.value()), request.id});
    return true;
  }
  if (rank.number == 0 || work.rounds_reported < 3 || request.verdict) return finish(work, false);
  // It has done its part. Unless rank 0 says what came of that, the disk does.
  return rank.has_lost_coordinator && finish(work, committed_.contains(request.id));
}

bool Simulation::finish(Work& work, bool has_succeeded) {
  Request& request = *work.request;
  outcomes_.emplace(request.id, has_succeeded);
  request.finish(has_succeeded ? std::nullopt : request.failure);
  return true;
}

}  // namespace shardkeep
