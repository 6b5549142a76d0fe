// Checks of the step hooks.
#include "cli/conformance/checks.h"
#include "cli/conformance/isolation.h"
#include "cli/conformance/toy_trainer.h"

namespace shardkeep::conformance {
namespace {

// The first step meets a fresh layout, and the others what an earlier one has left.
constexpr int kSteps = 3;

Verdict no_step_hooks() { return {Outcome::kSkipped, "it only saves and loads"}; }

Verdict check_training(const Candidate& candidate, const TrainingOptions& training_options,
                       Outcome if_all_refused = Outcome::kFailed) {
  if (!candidate.trains()) return no_step_hooks();
  Tally tally;
  for (const int ranks : candidate.subject.rank_counts) {
    const Activity activity(count_ranks(ranks));
    ShardedJob job(candidate, toy_model(training_options), ranks);
    if (!tally.add(job.refusal())) continue;
    job.run([&](const ShardedRank& self) {
      ToyTrainer trainer(self, training_options);
      for (int step = 0; step < kSteps; ++step) trainer.step();
    });
  }
  return tally.verdict(if_all_refused);
}

WholeTensors train_and_save(ShardedJob& job, int steps) {
  std::vector<Holding> holdings(job.strategies().size());
  job.run([&](const ShardedRank& self) {
    ToyTrainer trainer(self, {});
    for (int step = 0; step < steps; ++step) trainer.step();
    holdings[self.rank] = trainer.hold_masters();
  });
  return save(job.strategies(), holdings, 0);
}

}  // namespace

Verdict check_gradients(const Candidate& candidate) { return check_training(candidate, {}); }

Verdict check_accumulation(const Candidate& candidate) {
  return check_training(candidate, {.synchronizes = {false, false, true, true}});
}

Verdict check_skipped_units(const Candidate& candidate) {
  return check_training(candidate, {.synchronizes = {true, false, true}, .skips_units = true});
}

Verdict check_repeated_units(const Candidate& candidate) {
  return check_training(candidate, {.repeats_a_unit = true});
}

Verdict check_evaluation(const Candidate& candidate) {
  return check_training(candidate, {.synchronizes = {false, true}, .evaluates = true});
}

Verdict check_narrow_compute(const Candidate& candidate) {
  return check_training(candidate, {.compute_dtype = "BF16", .synchronizes = {false, true}},
                        Outcome::kSkipped);
}

Verdict check_resume(const Candidate& candidate) {
  if (!candidate.trains()) return no_step_hooks();
  constexpr int kStepsSaved = 2;
  const ToyModel model = toy_model({});
  Tally tally;
  for (const int saving_ranks : candidate.subject.rank_counts) {
    const Activity saving(count_ranks(saving_ranks));
    ShardedJob first(candidate, model, saving_ranks);
    if (!tally.add(first.refusal())) continue;
    WholeTensors saved = train_and_save(first, kStepsSaved);
    for (const int ranks : candidate.subject.rank_counts) {
      const Activity resuming("resumed on " + count_ranks(ranks));
      ShardedJob second(candidate, model, ranks);
      if (second.refusal()) continue;
      second.run([&](const ShardedRank& self) {
        ToyTrainer trainer(self, {});
        // So that the plugin has gathered weights which the load makes stale.
        trainer.evaluate(true);
        trainer.resume(saved, kStepsSaved, saving_ranks);
        trainer.step();
      });
    }
  }
  return tally.verdict();
}

}  // namespace shardkeep::conformance
