// Choosing, for all ranks, the checkpoint to load, and from whose files each rank reads it.
#pragma once

#include <memory>
#include <optional>

#include "ops/job/job.h"
#include "ops/rounds/rounds.h"
#include "reading/checkpoint.h"

namespace shardkeep {

struct Choice {
  std::unique_ptr<Files> remote;  // on a rank that sees no whole copy
  std::unique_ptr<Checkpoint> checkpoint;
  std::unique_ptr<FileServer> server;  // on the rank that the others read through
  bool is_named = false;               // and not taken as the newest of a run

  // Each of the three may use those before it.
  void clear();
};

// All ranks. The checkpoint is held, verified and open, or null if no path was given and there is
// none. A run's directory stands for its newest whole checkpoint on any host. Throws taken_away on
// all ranks or none.
void choose_checkpoint(Job& job, Rounds& rounds, const std::optional<Path>& path, Choice& choice);

void open_for_rank(const Rounds& rounds, Checkpoint& checkpoint);

// All ranks: a round that gives the first damage that the `work` of any throws, or "".
std::string find_first_damage(Rounds& rounds, const std::function<void()>& work);

// All ranks, for work that reads the choice, or some other source if there is none. All throw
// taken_away if any does, and also if any finds damage by reading ranges, so that the next choice
// passes over that checkpoint.
void read_on_all(Rounds& rounds, const Choice& choice, const Path& path,
                 const std::function<void()>& work);

// All ranks: a round in which all throw taken_away if the `work` of any does. Otherwise as
// Rounds::decide.
template <typename Work, typename Judge = NoJudge>
auto decide_unless_taken_away(Rounds& rounds, const Path& checkpoint, const Work& work,
                              const Judge& judge = {}) {
  using Report = decltype(work());
  using Decision = std::optional<DecisionOf<Judge, Report>>;
  std::optional<Report> report;
  try {
    report = work();
  } catch (const Error& error) {
    if (error.code() != kTakenAway) throw;
  }
  Decision decision = rounds.decide(report, [&](const auto& reports) -> Decision {
    std::vector<Report> results;
    for (const std::optional<Report>& one : reports) {
      if (!one) return std::nullopt;
      results.push_back(*one);
    }
    return run_judge(judge, std::move(results));
  });
  if (!decision) throw taken_away(checkpoint);
  return std::move(*decision);
}

}  // namespace shardkeep
