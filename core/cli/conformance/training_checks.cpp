// Checks of the step hooks.
#include <array>
#include <set>

#include "cli/conformance/checks.h"
#include "cli/conformance/isolation.h"
#include "cli/conformance/toy_trainer.h"

namespace shardkeep::conformance {
namespace {

// The first step meets a fresh layout, and the others what an earlier one has left.
constexpr int kSteps = 3;

// Unless the plugin has refused the job. Returns its largest errors.
Errors train(ShardedJob& job, const TrainingOptions& training_options, int steps, Tally& tally) {
  Errors errors;
  if (!tally.add(job.refusal())) return errors;
  job.run([&](const ShardedRank& self) {
    ToyTrainer trainer(self, training_options);
    for (int step = 0; step < steps; ++step) trainer.step();
    errors.include(trainer.errors());
  });
  return errors;
}

Verdict check_training(const Candidate& candidate, const TrainingOptions& training_options,
                       Outcome if_all_refused = Outcome::kFailed) {
  if (!candidate.trains()) return no_step_hooks();
  Tally tally;
  for (const int ranks : candidate.subject.rank_counts) {
    const Activity activity(count_ranks(ranks));
    ShardedJob job(candidate, toy_model(training_options), ranks);
    train(job, training_options, kSteps, tally);
  }
  return tally.verdict(if_all_refused);
}

// All on one; each on its own; taking turns on two; and the first alone.
std::set<std::vector<std::uint32_t>> ways_to_place(int ranks) {
  std::array<std::vector<std::uint32_t>, 4> ways;
  for (std::uint32_t rank = 0; static_cast<int>(rank) < ranks; ++rank) {
    const std::array hosts{0U, rank, rank % 2, std::min(rank, 1U)};
    for (std::size_t way = 0; way < ways.size(); ++way) ways[way].push_back(hosts[way]);
  }
  return {ways.begin(), ways.end()};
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

Verdict check_hosts(const Candidate& candidate) {
  if (!candidate.trains()) return no_step_hooks();
  Tally tally;
  for (const int ranks : candidate.subject.rank_counts) {
    for (const std::vector<std::uint32_t>& hosts : ways_to_place(ranks)) {
      const Activity activity(fmt::format("ranks on hosts {}", fmt::join(hosts, ", ")));
      ShardedJob job(candidate, toy_model({}), hosts);
      train(job, {}, kSteps, tally);
    }
  }
  return tally.verdict();
}

// A tolerance is relative, so it must hold for small and large numbers too.
Verdict check_tolerance(const Candidate& candidate) {
  if (!candidate.trains()) return no_step_hooks();
  Tally tally;
  Errors errors;
  for (const float magnitude : {1.F / 256, 1.F, 256.F}) {
    for (const int ranks : candidate.subject.rank_counts) {
      const Activity activity(
          fmt::format("numbers of about {} on {}", magnitude, count_ranks(ranks)));
      ShardedJob job(candidate, toy_model({}), ranks);
      errors.include(train(job, {.magnitude = magnitude}, kSteps, tally));
    }
  }
  Verdict verdict = tally.verdict();
  if (verdict.outcome != Outcome::kPassed) return verdict;
  verdict.detail = !errors.is_tolerated
                       ? "it declares none, and is exact"
                       : fmt::format("its errors reach {:.2g} in weights and {:.2g} in gradients",
                                     errors.of_weights, errors.of_gradients);
  return verdict;
}

// Replicas may part only after many steps, or only at a sync.
Verdict check_replicas(const Candidate& candidate) {
  if (!candidate.trains()) return no_step_hooks();
  Tally tally;
  std::vector<int> counts = candidate.subject.rank_counts;
  std::ranges::sort(counts, std::greater());
  for (const int ranks : counts) {
    const Activity activity(count_ranks(ranks));
    ShardedJob job(candidate, toy_model({}), ranks);
    train(job, {}, kStepsOfLongRun, tally);
    if (job.refusal()) continue;
    std::set<std::uint32_t> replicas;
    for (int rank = 0; rank < ranks; ++rank) replicas.insert(job.replica_of(rank));
    return {
        Outcome::kPassed,
        fmt::format("{} for {} steps on {}",
                    replicas.size() == 1 ? "equal" : fmt::format("{} train apart", replicas.size()),
                    kStepsOfLongRun, count_ranks(ranks))};
  }
  return tally.verdict();
}

}  // namespace shardkeep::conformance
