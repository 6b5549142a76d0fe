// The promises of a save, from C++.
#include <torch/nn/modules/batchnorm.h>
#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/lbfgs.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/schedulers/step_lr.h>
#include <torch/optim/sgd.h>

#include <csignal>

#include "support.h"

namespace shardkeep {
namespace {

struct NoisyImpl : NetImpl {
  NoisyImpl() { dropout = 0.2; }
  Tensor middle(Tensor x, const Tensor& input) override { return NetImpl::middle(norm(x), input); }
  nn::BatchNorm1d norm = register_module("norm", nn::BatchNorm1d(7));
};

TEST(Saving, FromOneRankResumesBitForBit) {
  for (const std::string& strategy : kStrategies) {
    SCOPED_TRACE(strategy);
    std::map<bool, std::vector<double>> losses;
    std::map<bool, TensorMap> ends;
    for (const bool resumes : {false, true}) {
      Job<Unit<NoisyImpl>> job(config_for(strategy));
      optim::StepLR scheduler(*job.optimizer, 2, 0.5);
      at::Generator generator = at::detail::createCPUGenerator(rank() + 10 * resumes);
      std::int64_t seen = rank();
      double best = INFINITY;
      Tensor drawn = torch::zeros(2);
      job.keeper.track("scheduler", scheduler);
      job.keeper.track("generator", generator);
      job.keeper.track("record", {{"best", &best}});
      job.keeper.track_per_rank("data", {{"seen", &seen}, {"drawn", &drawn}});
      const auto after_step = [&] {
        scheduler.step();
        drawn += torch::rand(2, generator) + ++seen;
      };
      if (resumes) {
        best = 0;
        loss_of(job.model, 0);
        EXPECT_EQ(job.keeper.load(), 3);
        EXPECT_EQ(best, INFINITY);
      } else {
        job.train_to(3, after_step);
        if (is_last_rank()) job.keeper.save();
      }
      losses[resumes] = job.train_to(7, after_step);
      ends[resumes] = job.keeper.state_dict("model");
      ends[resumes]["drawn"] = drawn;
    }
    EXPECT_EQ(losses[true], losses[false]);
    expect_near(ends[true], ends[false], 0);
  }
}

TEST(Saving, OnASignalStopsAllRanksAtAStepThatResumes) {
  const Config config{.json = R"({"strategy": {"name": "full_shard"},
      "checkpoint": {"dir": "signalled", "save_on_signal": ["SIGUSR2"]}})"};
  std::int64_t step = 0;
  {
    Job<Net> job(config);
    job.train_to(1);
    if (is_last_rank()) std::raise(SIGUSR2);
    expect_error("so the job stops after step", [&] { job.train_to(INT64_MAX, [&] { ++step; }); });
  }
  Job<Net> job(config);
  EXPECT_EQ(job.keeper.load(), 1 + step);
}

TEST(Saving, ReadsPeersThatWaitInABarrierOrHaveLeftTheirScope) {
  const TensorMap expected = twin<Net>(2);
  Job<Net> job(config_for("full_shard"));
  job.train_to(2);
  if (rank() == 0) {
    torch::rand(1);  // so that the peers' mark is not this place
    expect_near(job.keeper.state_dict("model"), expected, 1e-5);
  }
  barrier();
  if (rank() != 0) return;
  Net copy;
  job.keeper.gather("model", copy);
  expect_near(state_of(*copy), expected, 1e-5);
  EXPECT_EQ(job.keeper.state_dict("model", {"head.*"}).size(), 2);
  job.keeper.export_model("model", "exported");
  EXPECT_GT(std::filesystem::file_size("exported/model.safetensors"), 4 * 3 * 2 * 7 * 45);
  const TensorMap stored = read(job.keeper.save().wait());
  EXPECT_TRUE(stored.at("model/head.weight").equal(copy->head->weight));
  EXPECT_EQ(stored.at("optimizer/blocks.1.up.weight/exp_avg").sizes(), (at::IntArrayRef{45, 7}));
}

TEST(Saving, RefusesWhatCouldNotBeResumed) {
  Job<Net> job(config_for("full_shard"));
  job.train_to(1);
  job.keeper.save().wait();
  std::string text;
  job.keeper.track("record", {{"best", &text}});
  job.keeper.save("with a record").wait();
  int number = 0;
  job.keeper.track("record", {{"best", &number}});
  expect_error("'record' is tracked but is not in", [&] { job.keeper.load(); });
  expect_error("does not fit the type of that field", [&] { job.keeper.load("with a record"); });
  expect_error("cannot name a tracked object", [&] { job.keeper.track("a/b", job.model); });
  EXPECT_EQ(job.keeper.load({}, Names{"model", "optimizer"}), 1);
  job.keeper.track("optimizer", std::make_shared<optim::SGD>(job.model->parameters(), 0.1));
  expect_error("another kind of optimizer", [&] { job.keeper.load({}, Names{"optimizer"}); });

  loss_of(job.model, 0).backward();
  expect_error("the middle of gradient accumulation", [&] { job.keeper.save(); });
  job.model->zero_grad();
  if (ranks() == 1) return;
  expect_error("needs whole weights", [&] {
    job.keeper.track("other", std::make_shared<optim::LBFGS>(job.model->parameters()));
  });
  job.keeper.mark();
  if (rank() == 0) {
    for (const Tensor& slice : job.model->parameters()) slice.detach().add_(1);
    expect_error("on all ranks", [&] { job.keeper.save().wait(); });
  }
  barrier();
}

TEST(Saving, LoadsEachFieldOrSaysWhyNot) {
  Keeper keeper(config_for("ddp"));
  Tensor first = torch::ones(2);
  Tensor second = first * 2;
  Tensor unset;
  double fraction = 2.75;
  const Fields tensors{{"first", &first}, {"second", &second}, {"unset", &unset}};
  keeper.track("tensors", tensors);
  keeper.track("number", {{"value", &fraction}});
  keeper.save().wait();
  first = second = unset = torch::zeros(2);
  keeper.load();
  EXPECT_EQ(first[0].item<int>(), 1);
  EXPECT_EQ(second[0].item<int>(), 2);
  EXPECT_FALSE(unset.defined());

  int whole = 0;
  keeper.track("number", {{"value", &whole}});
  expect_error("does not fit the type of that field", [&] { keeper.load(); });
  keeper.track("tensors", {{"renamed", &first}});
  expect_error("has no field renamed", [&] { keeper.load({}, Names{"tensors"}); });
}

TEST(Saving, FailsWithTheRankThatThrew) {
  if (ranks() == 1) GTEST_SKIP();
  expect_error(is_last_rank() ? "its own" : "left on an error", [] {
    Job<Net> job(config_for("full_shard"));
    job.train_to(1);
    if (is_last_rank()) throw Error("its own");
    barrier();
    job.keeper.save().wait();
  });
  if (is_last_rank()) barrier();
}

struct Signum : optim::SGD {
  using SGD::SGD;
};

// As in test_libtorch.py.
std::shared_ptr<optim::Optimizer> make_stock(const std::string& kind, const nn::Module& model) {
  const std::vector<Tensor> weights = model.parameters();
  if (kind == "Adam") {
    return std::make_shared<optim::Adam>(weights, optim::AdamOptions().eps(1e-3).amsgrad(true));
  }
  if (kind == "SGD")
    return std::make_shared<optim::SGD>(weights, optim::SGDOptions(0.01).momentum(0.9));
  if (kind == "RMSprop") {
    return std::make_shared<optim::RMSprop>(
        weights, optim::RMSpropOptions(1e-3).eps(1e-3).centered(true).momentum(0.5));
  }
  if (kind == "Adagrad") return std::make_shared<optim::Adagrad>(weights);
  return make_optimizer(model);
}

void expect_same_on_all_ranks(const Tensor& mine) {
  std::vector first{mine.clone()};
  World::from_environment()->group()->broadcast(first)->wait();
  EXPECT_TRUE(mine.equal(first[0]));
}

TEST(Saving, ResumesLbfgsAndAnOptimizerOfTheProgramsOwn) {
  Keeper keeper(config_for("ddp"));
  Net model = keeper.shard(seeded<Net>());
  const Tensor loose = torch::ones(1).requires_grad_();
  const auto lbfgs = std::make_shared<optim::LBFGS>(
      model->parameters(), optim::LBFGSOptions(0.1).max_iter(3).line_search_fn("strong_wolfe"));
  const auto own =
      std::make_shared<Signum>(std::vector{loose}, optim::SGDOptions(0.1).momentum(0.9));
  keeper.track("model", model);
  keeper.track("optimizer", lbfgs);
  expect_error("track it with an OptimizerFormat", [&] { keeper.track("own", own); });
  keeper.track("own", own,
               OptimizerFormat::of<optim::SGDOptions, optim::SGDParamState>(
                   "Signum",
                   [](optim::SGDOptions& of) {
                     return Fields{{"lr", &of.lr()}};
                   },
                   [](optim::SGDParamState& of) {
                     return Fields{{"sum", &of.momentum_buffer()}};
                   }));
  const auto two_steps = [&] {
    for (int step = 0; step < 2; ++step) {
      keeper.step(*lbfgs, [&] {
        lbfgs->zero_grad();
        own->zero_grad();
        Tensor loss = loss_of(model, 0) + loose.square().sum();
        loss.backward();
        return loss;
      });
      expect_same_on_all_ranks(model->head->weight.detach());
      keeper.step(*own);
      keeper.mark();
    }
    TensorMap state = state_of(*model);
    state["loose"] = loose.detach().clone();
    return state;
  };
  two_steps();
  if (rank() == 0) keeper.save();
  const TensorMap expected = two_steps();
  EXPECT_EQ(keeper.load(), 2);
  expect_near(two_steps(), expected, 0);
}

// Python has written each checkpoint, and goes on from the next.
TEST(Crossing, GoesOnFromPython) {
  for (const char* kind : {"Adam", "AdamW", "SGD", "RMSprop", "Adagrad"}) {
    Keeper keeper(config_for("full_shard"));
    Net model = keeper.shard(Net());
    const auto optimizer = make_stock(kind, *model);
    LossScaler scaler;
    optim::StepLR scheduler(*optimizer, 3, 0.5);
    keeper.track("scheduler", scheduler);
    keeper.track("model", model);
    keeper.track("optimizer", optimizer);
    keeper.track("scaler", scaler.fields());
    ASSERT_EQ(keeper.load(kind), 3);
    EXPECT_EQ(scaler.scale(), 128);
    train(keeper, model, *optimizer, 6, [&] { scheduler.step(), torch::rand(1); });
    keeper.save(kind).wait();
  }
}

TEST(Crossing, TakesDeepSpeedsMasters) {
  Keeper keeper(config_for("zero 3"));
  Net model = keeper.shard(Net());
  keeper.track("model", model);
  keeper.track("optimizer", make_optimizer(*model));
  keeper.load("deepspeed");
  const Tensor master = read("deepspeed").at("optimizer/blocks.0.up.weight/@master");
  EXPECT_TRUE(keeper.state_dict("model").at("blocks.0.up.weight").equal(master));
}

}  // namespace
}  // namespace shardkeep
