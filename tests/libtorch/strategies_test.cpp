// Strategies that give weights owners, keep state, or lose precision.
#include <torch/optim/sgd.h>

#include "support.h"

namespace shardkeep {
namespace {

Config sample_config(const std::string& name, const std::string& options) {
  const std::string run = testing::UnitTest::GetInstance()->current_test_info()->name();
  return {.json =
              c10::str(R"({"strategy": {"name": ")", name, R"(", "options": {)", options,
                       R"(}, "plugin_dirs": [")", SAMPLE_PLUGINS, R"("]}, "checkpoint": {"dir": ")",
                       run, "/", name, options.size(), R"("}})")};
}

// Adafactor's way with matrices: it needs their shape, and its state has another.
struct RowState : optim::OptimizerCloneableParamState<RowState> {
  Tensor squares;
};

struct RowOptions : optim::OptimizerCloneableOptions<RowOptions> {};

struct ByRows : optim::Optimizer {
  explicit ByRows(const std::vector<Tensor>& weights)
      : Optimizer(weights, std::make_unique<RowOptions>()) {}

  Tensor step(LossClosure /*closure*/) override {
    const torch::NoGradGuard no_graph;
    for (Tensor& weight : param_groups()[0].params()) {
      if (!weight.grad().defined()) continue;
      const Tensor squares = weight.grad().square().mean(-1, true);
      auto& state = state_[weight.unsafeGetTensorImpl()];
      if (!state) state = std::make_unique<RowState>();
      Tensor& sum = static_cast<RowState&>(*state).squares;
      sum = sum.defined() ? sum + squares : squares;
      weight.sub_(weight.grad() / (sum + 1e-4).sqrt(), 0.01);
    }
    return {};
  }

  static OptimizerFormat format() {
    OptimizerFormat format = OptimizerFormat::of<RowOptions, RowState>(
        "ByRows", [](RowOptions&) { return Fields(); },
        [](RowState& of) -> Fields {
          return {{"squares", &of.squares}};
        });
    format.is_elementwise = false;
    return format;
  }
};

TEST(Strategies, OwnersStepWholeMatricesAndAnotherStageResumesThem) {
  Net alone = seeded<Net>();
  ByRows stock(alone->parameters());
  for (int step = 0; step < 6; ++step) {
    stock.zero_grad();
    loss_of(alone, step, true).backward();
    stock.step(nullptr);
  }
  for (const int stage : {1, 2, 3}) {
    Keeper keeper(sample_config("zero", c10::str(R"("split": "parameters", "stage": )", stage)));
    Net model = keeper.shard(seeded<Net>());
    const auto optimizer = std::make_shared<ByRows>(model->parameters());
    keeper.track("model", model);
    keeper.track("optimizer", optimizer, ByRows::format());
    ASSERT_EQ(keeper.load(), 2 * stage - 2);
    train(keeper, model, *optimizer, 2 * stage);
    if (is_last_rank()) keeper.save().wait();
    if (stage == 3) expect_near(keeper.state_dict("model"), state_of(*alone), 1e-5);
  }
  if (ranks() == 1) return;
  Job<Net> sliced(config_for("zero 2"));
  expect_error(R"(split = "parameters")", [&] {
    sliced.keeper.track("other", std::make_shared<ByRows>(sliced.model->parameters()),
                        ByRows::format());
  });
}

// Each rank's replica in turn, in one process.
TensorMap plain_diloco(int steps, int local_steps) {
  Net outer = seeded<Net>();
  optim::SGD outer_optimizer(outer->parameters(),
                             optim::SGDOptions(0.7).momentum(0.9).nesterov(true));
  std::vector<Net> replicas;
  std::vector<std::shared_ptr<optim::AdamW>> optimizers;
  optimizers.reserve(ranks());
  for (int replica = 0; replica < ranks(); ++replica) {
    optimizers.push_back(make_optimizer(*replicas.emplace_back(seeded<Net>())));
  }
  for (int step = 0; step < steps; ++step) {
    for (int replica = 0; replica < ranks(); ++replica) {
      optimizers[replica]->zero_grad();
      loss_on(replicas[replica], batch_of(step).chunk(ranks())[replica]).backward();
      optimizers[replica]->step();
    }
    if ((step + 1) % local_steps != 0) continue;
    const torch::NoGradGuard no_graph;
    for (auto& [key, anchor] : outer->named_parameters().pairs()) {
      anchor.mutable_grad() = anchor.clone();
      for (Net& replica : replicas)
        anchor.grad().sub_(replica->named_parameters()[key], 1. / ranks());
    }
    outer_optimizer.step();
    for (const auto& [key, anchor] : outer->named_parameters().pairs()) {
      for (Net& replica : replicas) replica->named_parameters()[key].copy_(anchor);
    }
  }
  return state_of(*replicas[rank()]);
}

TEST(Strategies, DilocoMatchesPlainLibtorchAndResumesExactlyBetweenTwoSyncs) {
  const Config config = sample_config("diloco", R"("local_steps": 4)");
  TensorMap unbroken;
  {
    Job<Net> job(config);
    job.train_to(6);
    if (is_last_rank()) job.keeper.save().wait();
    job.train_to(14);
    unbroken = state_of(*job.model);
  }
  expect_near(unbroken, plain_diloco(14, 4), 1e-5);
  Job<Net> job(config);
  ASSERT_EQ(job.keeper.load(), 6);
  job.train_to(14);
  expect_near(state_of(*job.model), unbroken, 0);
}

TEST(Strategies, AReplicaOfSeveralRanksClipsByItsOwnNorm) {
  if (ranks() != 4) GTEST_SKIP();
  Job<Net> job(sample_config("diloco", R"("group_size": 2)"));
  Net alone = seeded<Net>();
  loss_on(alone, batch_of(0).chunk(2)[rank() / 2]).backward();
  loss_of(job.model, 0).backward();
  EXPECT_NEAR(clip_grad_norm(job.model->parameters(), 9), clip_grad_norm(alone->parameters(), 9),
              1e-5);
}

TEST(Strategies, Int8GathersStayNearExactTrainingAndResumeExactly) {
  const Config config = sample_config("int8_shard", R"("block": 16)");
  std::vector<double> losses;
  {
    Job<Net> job(config);
    job.train_to(3);
    if (is_last_rank()) job.keeper.save().wait();
    losses = job.train_to(6);
    expect_near(job.keeper.state_dict("model"), twin<Net>(6), 5e-3);
  }
  Job<Net> job(config);
  job.keeper.load();
  EXPECT_EQ(job.train_to(6), losses);
}

TEST(Strategies, AGradientThatIsKeptOutlivesTheNextBackward) {
  for (const std::string& strategy : kStrategies) {
    Job<Net> job(config_for(strategy));
    job.train_to(1);
    std::vector<std::pair<Tensor, Tensor>> kept;
    for (const Tensor& weight : job.model->parameters()) {
      if (weight.grad().defined()) kept.emplace_back(weight.grad(), weight.grad().clone());
    }
    job.train_to(2);
    for (const auto& [gradient, copy] : kept) EXPECT_TRUE(gradient.equal(copy)) << strategy;
  }
}

}  // namespace
}  // namespace shardkeep
