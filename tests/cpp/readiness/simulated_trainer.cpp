// The simulation's scripts, which use a board as Keeper does.
#include "readiness/simulation.h"

namespace shardkeep {

// After each step, any ranks make any of two calls, in either order.
void Simulation::write_scripts() {
  const bool marks = dice_.one_in(3);
  for (std::int64_t steps = dice_.roll(1, 3); steps > 0; --steps) {
    const std::int64_t collectives = dice_.roll(1, 2);
    const Spec save{.path = "a", .lazy = dice_.one_in(3)};
    const Spec other{.kind = dice_.one_in(2) ? RequestKind::kSave : RequestKind::kGather,
                     .path = "b"};
    for (Rank& rank : ranks_) {
      for (std::int64_t i = 0; i < collectives; ++i) add_collective(rank);
      add_step(rank);
      if (marks) {
        rank.script.emplace_back([&rank] {
          rank.board.progress.add_explicit_mark({.counts = rank.counts()});
          return true;
        });
      }
      const bool saves_first = dice_.one_in(2);
      for (const bool saves : {saves_first, !saves_first}) {
        if (dice_.one_in(saves ? 3 : 6)) add_call(rank, saves ? save : other, dice_.one_in(2));
      }
    }
  }
  for (Rank& rank : ranks_) add_close(rank);
}

// A gate: it is counted at once, and holds the rank until all have reached it.
void Simulation::add_collective(Rank& rank) {
  rank.script.emplace_back([&rank] { return ++rank.collectives > 0; });
  rank.script.emplace_back([this, &rank] {
    bool is_open = true;
    for (const Rank& other : ranks_) {
      if (other.collectives >= rank.collectives) continue;
      is_open = false;
      if (other.is_alive) continue;
      leave(rank, "a collective failed");
      return true;
    }
    return is_open;
  });
}

void Simulation::add_step(Rank& rank) {
  Board& board = rank.board;
  rank.script.emplace_back([&board] { return board.activity.at_fence = true; });
  rank.script.emplace_back([this, &rank, &board] {
    if (fault_ == PlantedFault::kStepDoesNotWait) {
      board.activity.at_fence = false;
      board.progress.begin_step("optimizer");
    } else if (!board.pass_fence("optimizer")) {
      return false;
    }
    rank.weights = kHalfUpdated;
    return true;
  });
  rank.script.emplace_back([&rank, &board] {
    board.progress.end_step("optimizer", {.baseline = rank.counts()});
    rank.weights = board.progress.step();
    return true;
  });
}

void Simulation::add_call(Rank& rank, const Spec& asked, bool waits) {
  Board& board = rank.board;
  const auto spec = std::make_shared<Spec>(asked);
  const auto own = std::make_shared<RequestPointer>();
  rank.script.emplace_back([spec, &rank, &board] {
    const Mark& mark = *board.progress.latest_mark();
    spec->opener = rank.number;
    spec->position = board.progress.position();
    spec->step = board.progress.step();
    spec->mark_index = mark.index;
    spec->at_explicit_mark = mark.is_explicit;
    spec->counts = counts_since(mark.baseline, rank.counts());
    board.begin_call(*spec, std::make_shared<Call>(Call{.counts = spec->counts}));
    return true;
  });
  rank.script.emplace_back([own, &rank, &board] {
    *own = board.activity.own;
    if (*own || rank.has_lost_coordinator) {
      board.drop_unjoined_call();
      return true;
    }
    std::optional<OpenRequest> open = board.ask_to_open();
    if (!open) return false;
    rank.outgoing.push_back({std::move(*open)});
    rank.script.push_front(rank.script.front());  // the agent may wake it to ask again
    return true;
  });
  rank.script.emplace_back([spec, own, &board] {
    const Phase copied = spec->lazy ? Phase::kAllReady : Phase::kCopied;
    const Phase awaited = spec->kind == RequestKind::kSave ? copied : Phase::kFinished;
    if (*own && !board.may_return(*spec, **own, awaited)) return false;
    board.activity.leave_call();
    return true;
  });
  if (!waits) return;
  rank.script.emplace_back([own, &board] {
    board.activity.own = *own;
    return board.activity.blocked = true;
  });
  rank.script.emplace_back([own, &board] {
    if (*own && !(*own)->is_finished()) return false;
    board.activity.leave_call();
    return true;
  });
}

void Simulation::add_close(Rank& rank) {
  rank.script.emplace_back([&rank] {
    rank.board.activity = {.done_training = true, .closing = true};
    rank.outgoing.push_back({Closing{rank.counts()}});
    return true;
  });
  rank.script.emplace_back([this, &rank] {
    if (!rank.work.empty() || !(rank.is_dismissed || rank.has_lost_coordinator)) return false;
    leave(rank, "");
    return true;
  });
}

// In place of the rest of the script.
void Simulation::leave(Rank& rank, const std::string& failure) {
  rank.is_leaving = true;
  rank.board.fail_unfinished(Error(SK_ERROR_RANKS, "it left"));
  rank.script.resize(1);
  rank.script.emplace_back([&rank, failure] {
    if (!rank.work.empty()) return false;
    rank.outgoing.push_back({Farewell{failure}});
    return true;
  });
  rank.script.emplace_back([this, &rank] {
    // The coordinator lives in rank 0, and passes on what that has said.
    if (!rank.outgoing.empty() && ranks_[0].is_alive) return false;
    rank.is_alive = false;
    return true;
  });
}

bool Simulation::run_trainer(Rank& rank) {
  if (!rank.script.front()()) return false;
  rank.script.pop_front();
  return true;
}

void Simulation::cause_mishap(Rank& rank) {
  if (!rank.is_alive || rank.is_leaving) return;
  has_had_mishap_ = true;
  if (dice_.one_in(3)) {
    // It is killed, with some of its last messages still unsent.
    rank.is_alive = false;
    rank.outgoing.resize(dice_.roll(0, std::ssize(rank.outgoing)));
    for (Rank& other : ranks_) {
      if (rank.number == 0) other.incoming.resize(dice_.roll(0, std::ssize(other.incoming)));
    }
    return;
  }
  // Ctrl-C, which gives up the call that it interrupts and ends the script.
  const RequestPointer own = rank.board.activity.own;
  if (own && (own->can_be_given_up() || fault_ == PlantedFault::kInterruptStopsACommit)) {
    own->failure = Error(SK_ERROR_INTERRUPTED, "interrupted");
    rank.outgoing.push_back({Failure::of(*own->failure), own->id});
  }
  rank.board.drop_unjoined_call();
  rank.board.activity.leave_call();
  leave(rank, "interrupted");
  rank.script.pop_front();
}

}  // namespace shardkeep
