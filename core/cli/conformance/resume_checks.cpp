// Checks that training goes on from a save.
#include "cli/conformance/checks.h"
#include "cli/conformance/isolation.h"
#include "cli/conformance/toy_trainer.h"

namespace shardkeep::conformance {
namespace {

// All ranks of a job after some step.
struct Moment {
  explicit Moment(int ranks) : held(ranks), references(ranks) {}

  void take(const ShardedRank& self) {
    held[self.rank] = HeldState(self, toy_model({}));
    references[self.rank] = self.job.references[self.rank];
  }

  std::vector<HeldState> held;
  std::vector<Parameters> references;
};

// What a load on another layout reads.
struct SavedMoment {
  WholeTensors model;
  WholeTensors own;
  Parameters weights;
};

SavedMoment save_moment(const ShardedJob& job, Moment moment) {
  SavedMoment saved;
  std::vector<Holding> models;
  std::vector<Holding> states;
  for (HeldState& held : moment.held) {
    const auto rank = static_cast<int>(models.size());
    if (job.replica_of(rank) == 0) saved.weights = moment.references[rank];
    models.push_back(std::move(held.model));
    states.push_back(std::move(held.own));
  }
  saved.model = save(job.strategies(), models, 0);
  if (job.strategies()[0]->hooks().list_state != nullptr) {
    saved.own = save(job.strategies(), states, 0);
  }
  return saved;
}

void load_moment(const ShardedRank& self, ToyTrainer& trainer, SavedMoment& saved, int steps) {
  HeldState held(self, toy_model({}));
  load(self.strategy, held.model, saved.model);
  if (self.sharding.has_state()) load(self.strategy, held.own, saved.own);
  trainer.restore(held, saved.weights, steps);
}

void make_steps(ToyTrainer& trainer, int steps) {
  for (int step = 0; step < steps; ++step) trainer.step();
}

void expect_weights_of(const Moment& unbroken, const ShardedRank& self, const char* advice) {
  const ToyModel model = toy_model({});
  for (std::size_t p = 0; p < model.parameters.size(); ++p) {
    if (self.job.references[self.rank][p] == unbroken.references[self.rank][p]) continue;
    fail_check("{} ends otherwise than in an unbroken run; {}", model.parameters[p].name, advice);
  }
}

}  // namespace

Verdict check_resume(const Candidate& candidate) {
  if (!candidate.trains()) return no_step_hooks();
  constexpr int kStepsSaved = 2;
  const ToyModel model = toy_model({});
  Tally tally;
  for (const int saving_ranks : candidate.subject.rank_counts) {
    const Activity saving(count_ranks(saving_ranks));
    ShardedJob first(candidate, model, saving_ranks);
    if (!tally.add(first.refusal())) continue;
    Moment moment(saving_ranks);
    first.run([&](const ShardedRank& self) {
      ToyTrainer trainer(self, {});
      make_steps(trainer, kStepsSaved);
      moment.take(self);
    });
    SavedMoment saved = save_moment(first, std::move(moment));
    for (const int ranks : candidate.subject.rank_counts) {
      const Activity resuming("resumed on " + count_ranks(ranks));
      ShardedJob second(candidate, model, ranks);
      if (second.refusal()) continue;
      second.run([&](const ShardedRank& self) {
        ToyTrainer trainer(self, {});
        // So that the plugin has gathered weights which the load makes stale.
        trainer.evaluate(true);
        load_moment(self, trainer, saved, kStepsSaved);
        trainer.step();
      });
    }
  }
  return tally.verdict();
}

// Whatever else it keeps shows as a difference between an unbroken run and a resumed one.
Verdict check_own_state(const Candidate& candidate) {
  if (!candidate.trains()) return no_step_hooks();
  const sk_plugin& hooks = candidate.plugin.hooks;
  if (hooks.list_state == nullptr && hooks.finish_step == nullptr) {
    return {Outcome::kPassed, "it has none"};
  }
  constexpr int kHalf = kStepsOfLongRun / 2;
  const ToyModel model = toy_model({});
  Tally tally;
  for (const int ranks : candidate.subject.rank_counts) {
    const Activity activity(count_ranks(ranks));
    ShardedJob unbroken(candidate, model, ranks);
    if (!tally.add(unbroken.refusal())) continue;
    Moment start(ranks);
    Moment middle(ranks);
    Moment end(ranks);
    unbroken.run([&](const ShardedRank& self) {
      ToyTrainer trainer(self, {});
      start.take(self);
      make_steps(trainer, kHalf);
      middle.take(self);
      make_steps(trainer, kHalf);
      end.take(self);
    });
    ShardedJob(candidate, model, ranks).run([&](const ShardedRank& self) {
      ToyTrainer trainer(self, {});
      {
        const Activity resumed(fmt::format("resumed after step {}", kHalf));
        trainer.restore(middle.held[self.rank], middle.references[self.rank], kHalf);
        make_steps(trainer, kHalf);
        expect_weights_of(end, self, "list_state must have all that the strategy keeps");
      }
      const Activity restarted("after a load of the weights alone");
      HeldState weights_alone(self, model);
      weights_alone.model = std::move(start.held[self.rank].model);
      trainer.restore(weights_alone, start.references[self.rank], 0);
      make_steps(trainer, kHalf);
      expect_weights_of(middle, self, "reset_state must set all of its state");
    });
    save_moment(unbroken, std::move(end));
  }
  return tally.verdict();
}

}  // namespace shardkeep::conformance
