// Each strategy against one process on the joined batch.
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/utils/clip_grad.h>

#include "support.h"

namespace shardkeep {
namespace {

struct Forked {
  auto tensors() { return std::tie(total, parts); }
  Tensor total;
  TensorMap parts;
};

struct ForkImpl : BlockImpl {
  Forked forward(const Tensor& x, const std::vector<Tensor>& others, double gain = 1) {
    const Tensor y = BlockImpl::forward(x * others[0]) * gain;
    return {y + others[1], {{"view", y.slice(1, 0, 7)}, {"weight", norm->bias.slice(0, 0, 7)}}};
  }
};

// All that training must cope with. Rows whose first input is large take a branch.
struct AwkwardImpl : NetImpl {
  AwkwardImpl() {
    for (Tensor& weight : blocks[0]->norm->parameters()) weight.requires_grad_(false);
    for (Tensor& weight : blocks[1]->parameters()) weight.requires_grad_(false);
    blocks[2]->up = blocks[2]->replace_module("up", blocks[0]->up);
  }

  Tensor middle(Tensor x, const Tensor& input) override {
    for (const int number : {2, 0, 1, 2}) x = blocks[number](x);
    Forked forked = fork(x, std::vector{x.sigmoid(), x});
    x = forked.total + forked.parts["view"].tanh_() + forked.parts["weight"];
    const Tensor rows = input.slice(1, 0, 1) > 1.2;
    return rows.any().item<bool>() ? torch::where(rows, rare(x) * rare_gain, x) : x;
  }

  Unit<ForkImpl> fork = register_module("fork", Unit<ForkImpl>());
  Block never = register_module("never", Block());
  Block rare = register_module("rare", Block());
  Tensor rare_gain = register_parameter("rare_gain", torch::ones(7));
};
using Awkward = Unit<AwkwardImpl>;

// Activation checkpointing, which libtorch lacks.
struct Recompute : torch::autograd::Function<Recompute> {
  using Context = torch::autograd::AutogradContext;
  static Tensor forward(Context* context, const Tensor& x, Block* block) {
    blocks.push_back(block);
    context->save_for_backward({x});
    return (*block)(x);
  }
  static std::vector<Tensor> backward(Context* context, const std::vector<Tensor>& gradients) {
    const at::AutoGradMode records(true);
    const Tensor x = context->get_saved_variables()[0].detach().requires_grad_();
    (*blocks.back())(x).backward(gradients[0]);
    blocks.pop_back();
    return {x.grad(), {}};
  }
  static inline std::vector<Block*> blocks;
};

struct CheckpointedImpl : NetImpl {
  Tensor middle(Tensor x, const Tensor& /*input*/) override {
    return blocks[2](Recompute::apply(Recompute::apply(x, &blocks[0]), &blocks[1]));
  }
};

struct ChainImpl : nn::Module {
  Tensor forward(const Tensor& x) { return layers->forward(x); }
  nn::Sequential layers = register_module("layers", nn::Sequential());
};

TEST(Training, MatchesOneProcessOnAnAwkwardModel) {
  const TensorMap expected = twin<Awkward>(20);
  for (const std::string& strategy : kStrategies) {
    SCOPED_TRACE(strategy);
    Job<Awkward> job(config_for(strategy));
    job.train_to(20, [&] {
      const c10::InferenceMode evaluates;
      loss_of(job.model, 99);
    });
    const TensorMap weights = job.keeper.state_dict("model");
    expect_near(weights, expected, 1e-5);
    EXPECT_TRUE(weights.at("never.up.weight").equal(seeded<Awkward>()->never->up->weight));
  }
}

TEST(Training, AccumulatesClipsAndRecomputesAsOneProcessDoes) {
  using Model = Unit<CheckpointedImpl>;
  for (const double order : {2.0, double{INFINITY}}) {
    auto alone = seeded<Model>();
    const auto stock = make_optimizer(*alone);
    std::vector<double> norms;
    for (int step = 0; step < 4; ++step) {
      for (int micro = 0; micro < 3; ++micro) loss_of(alone, 3 * step + micro, true).backward();
      norms.push_back(nn::utils::clip_grad_norm_(alone->parameters(), 0.5, order));
      ASSERT_GT(norms.back(), 0.5);
      stock->step();
      stock->zero_grad(false);
    }
    for (const std::string& strategy : kStrategies) {
      SCOPED_TRACE(strategy);
      Job<Model> job(config_for(strategy));
      for (int step = 0; step < 4; ++step) {
        for (int micro = 0; micro < 3; ++micro) {
          const NoSync only_adds(*job.model, micro == 0);
          loss_of(job.model, 3 * step + micro).backward();
        }
        EXPECT_NEAR(clip_grad_norm(job.model->parameters(), 0.5, order), norms[step], 1e-4);
        job.keeper.step(*job.optimizer);
        job.optimizer->zero_grad(false);
      }
      expect_near(job.keeper.state_dict("model"), state_of(*alone), 1e-5);
    }
  }
}

TEST(Training, AccumulatingSendsNothingAndIsNoPlaceToSaveOrStep) {
  for (const char* strategy : {"ddp", "zero 2", "shard_grad_op"}) {
    Job<Net> job(config_for(strategy));
    const NoSync only_adds(*job.model);
    const Tensor loss = loss_of(job.model, 0);
    const auto before = job.keeper.world().count_collectives();
    loss.backward();
    loss_of(job.model, 1).backward();
    EXPECT_EQ(job.keeper.world().count_collectives(), before) << strategy;
    expect_error("the middle of gradient accumulation", [&] { job.keeper.save(); });
    expect_error("did not synchronize", [&] { job.keeper.step(*job.optimizer); });
  }
}

TEST(Training, NarrowComputeKeepsWideMastersAndOneLossScale) {
  const TensorMap expected = twin<Net>(3);
  for (const char* strategy : {"ddp", "zero 1", "shard_grad_op", "full_shard"}) {
    for (const at::ScalarType dtype : {at::kBFloat16, at::kHalf}) {
      SCOPED_TRACE(c10::str(strategy, " ", dtype));
      Job<Net> job(config_for(strategy), {.compute = dtype});
      EXPECT_EQ(job.model(torch::ones(5)).scalar_type(), dtype);
      LossScaler scaler(64, 2);
      std::vector<double> scales;
      for (const int batch : {0, -1, 1, 2}) {
        scaler.scale(loss_of(job.model, std::max(batch, 0))).backward();
        // One element, which only one rank has unless all have everything.
        if (batch < 0) job.model->head->bias.grad().fill_(INFINITY);
        EXPECT_EQ(scaler.step(job.keeper, *job.optimizer), batch >= 0);
        scaler.update();
        scales.push_back(scaler.scale());
        job.optimizer->zero_grad();
      }
      EXPECT_EQ(scales, (std::vector<double>{64, 32, 32, 64}));
      EXPECT_EQ(job.keeper.step(), 4);
      const TensorMap weights = job.keeper.state_dict("model");
      expect_near(weights, expected, 3e-3);
      EXPECT_FALSE(
          weights.at("head.weight").equal(weights.at("head.weight").to(dtype).to(at::kFloat)));
    }
  }
}

TEST(Training, KeepsBuffersInStep) {
  Keeper keeper(config_for("ddp", R"(, "compute": "bf16")"));
  Unit<ChainImpl> model;
  nn::BatchNorm1d norm(5);
  model->layers->push_back(norm);
  model->layers->push_back(nn::Linear(5, 1));
  keeper.shard(model);
  norm->running_mean.fill_(10 * (1 + rank()));
  model(torch::zeros({2, 5})).sum().backward();
  EXPECT_TRUE(norm->running_mean.allclose(torch::full({5}, 9.F)));
}

// A whole weight that is kept past its unit's forward is zero if that unit is freed.
bool frees_blocks(const std::string& more, const ShardOptions& options) {
  Job<Net> job(config_for("full_shard", more), options);
  Tensor kept;
  const auto look = [&](const Tensor& x) {
    const Tensor y = job.model->blocks[0]->run(
        [&](const Tensor& same) { return kept = job.model->blocks[0]->up->weight.t(), same; }, x);
    return kept.abs().sum().item<double>() == 0;
  };
  return job.model->run(look, torch::ones(7));
}

TEST(Training, UnitsAreChosenByClassOrSizeAndAFreedWeightCanBeTouched) {
  const bool is_sharded = ranks() > 1;
  EXPECT_EQ(frees_blocks("", {}), is_sharded);
  EXPECT_EQ(frees_blocks(R"(, "units": ["Block"])", {}), is_sharded);
  EXPECT_EQ(frees_blocks(R"(, "unit_size": 600)", {}), is_sharded);
  EXPECT_EQ(frees_blocks(R"(, "unit_size": 700)", {.units = {"Block"}}), is_sharded);
  EXPECT_FALSE(frees_blocks(R"(, "unit_size": 700)", {}));
  EXPECT_FALSE(frees_blocks("", {.unit_size = 700}));
  expect_error("can be units in this model are Block, Net",
               [] { frees_blocks(R"(, "units": ["Linear"])", {}); });
  expect_error("no shardkeep::Unit of that class", [] { frees_blocks("", {.units = {"Linear"}}); });
}

struct LayerImpl : nn::Module {
  explicit LayerImpl(const Tensor& given) : weight(register_parameter("weight", given)) {}
  Tensor forward(const Tensor& x) { return x.matmul(weight).tanh(); }
  Tensor weight;
};

TEST(Training, BuildsAModelUnitByUnitOrOnTheMetaDevice) {
  torch::manual_seed(0);
  const Tensor weights = torch::randn({3, 40, 40});
  Tensor expected = torch::ones(40);
  for (const Tensor& weight : weights.unbind()) expected = expected.matmul(weight).tanh();
  for (const at::Device device : {at::kCPU, at::kMeta}) {
    Keeper keeper(config_for("full_shard"));
    Unit<ChainImpl> model;
    for (const Tensor& weight : weights.unbind()) {
      const Unit<LayerImpl> layer(weight.clone().to(device));
      model->layers->push_back(device.is_meta() ? layer : keeper.shard(layer));
      if (device.is_cpu()) {
        EXPECT_LE(layer->weight.numel(), 1600 / ranks() + 1);
      }
    }
    keeper.track("model", keeper.shard(model));
    if (device.is_meta()) expect_error("has no weights yet", [&] { model(torch::ones(40)); });
    device.is_meta() ? void(keeper.load()) : void(keeper.save());
    EXPECT_TRUE(model(torch::ones(40)).allclose(expected, 0, 1e-5));
  }
}

TEST(Training, ZeroGradDropsWhatWasAddedUp) {
  Job<Net> job(config_for("full_shard"));
  {
    const NoSync only_adds(*job.model);
    loss_of(job.model, 7).backward();
  }
  zero_grad(*job.model);
  job.train_to(2);
  expect_near(job.keeper.state_dict("model"), twin<Net>(2), 1e-5);
}

TEST(Training, ABackwardNeverReadsAFreedWeight) {
  Keeper keeper(config_for("full_shard"));
  Net teacher;
  for (Tensor& weight : teacher->parameters()) weight.requires_grad_(false);
  keeper.shard(teacher);
  Tensor feature;
  const auto peek = [&](const Tensor& x) { return feature = teacher->blocks[0]->up(x), x * 2; };
  teacher->blocks[0]->run(peek, torch::ones({2, 7}).requires_grad_());
  if (ranks() > 1) {
    EXPECT_THROW(feature.sum().backward(), c10::Error);
  } else {
    EXPECT_NO_THROW(feature.sum().backward());
  }
}

TEST(Training, StockModulesCloneRunHooksAndMayNotChangeACopy) {
  const Unit<nn::LinearImpl> layer(2, 2);
  const nn::Sequential chain(layer);
  const auto copy = std::dynamic_pointer_cast<nn::SequentialImpl>(chain->clone());
  EXPECT_TRUE(copy->forward(torch::ones(2)).equal(layer.ptr()->forward(torch::ones(2))));

  Keeper keeper(config_for("full_shard"));
  layer->weight.register_hook([](const Tensor& grad) { return grad * 0; });
  keeper.shard(layer)(torch::ones(2)).sum().backward();
  EXPECT_NEAR(clip_grad_norm(layer->parameters(), 9), std::sqrt(2), 1e-6);
  if (ranks() == 1) return;
  expect_error("would copy this rank's slices", [&] { layer->clone(); });
  auto table = keeper.shard(Unit<nn::EmbeddingImpl>(nn::EmbeddingOptions(3, 4).max_norm(0.1)));
  expect_error("has changed weight in place", [&] { table(torch::ones(1, at::kLong)); });
}

struct SkippingImpl : NetImpl {
  Tensor middle(Tensor x, const Tensor& input) override {
    x = blocks[0](x);
    return skips ? x : NetImpl::middle(x, input);
  }
  bool skips = false;
};

TEST(Training, TwoModelsTrainWhileOneRankSkipsUnits) {
  using Model = Unit<SkippingImpl>;
  const auto backward = [](Model& first, Model& second, int as_rank, double share) {
    second->skips = as_rank == 0;
    (second(first(torch::full({5}, 1. + as_rank)).expand({5})) * share).sum().backward();
  };
  for (const char* strategy : {"ddp", "shard_grad_op"}) {
    Keeper keeper(config_for(strategy));
    std::array alone{seeded<Model>(), seeded<Model>(1)};
    std::array sharded{keeper.shard(seeded<Model>()), keeper.shard(seeded<Model>(1))};
    for (int other = 0; other < ranks(); ++other) backward(alone[0], alone[1], other, 1. / ranks());
    backward(sharded[0], sharded[1], rank(), 1);
    for (const int i : {0, 1}) {
      EXPECT_NEAR(clip_grad_norm(sharded[i]->parameters(), 1e9),
                  clip_grad_norm(alone[i]->parameters(), 1e9), 1e-4);
    }
  }
}

TEST(Training, NamesMisuseAndGoesOnAfterABackwardThatThrew) {
  Job<Net> job(config_for("full_shard"));
  expect_error("used outside its unit's forward",
               [&] { job.model->embed->weight.sum().backward(); });
  const Tensor input = torch::ones(5).requires_grad_();
  input.register_hook([](const Tensor&) { throw Error("a hook's own"); });
  expect_error("a hook's own", [&] { job.model(input).sum().backward(); });
  EXPECT_THROW(job.model(torch::ones(6)), c10::Error);
  job.train_to(3);
  expect_near(job.keeper.state_dict("model"), twin<Net>(3), 1e-5);

  if (ranks() > 1) {
    expect_error("needs weights that stay",
                 [&] { torch::autograd::grad({job.model(input).sum()}, {input}, {}, true, true); });
    const Tensor older = loss_of(job.model, 0);
    loss_of(job.model, 1).backward();
    expect_error("a backward of its own", [&] { (older + loss_of(job.model, 2)).backward(); });
  }
  expect_error("some of the weights of another", [&] { job.keeper.shard(job.model->blocks[0]); });
  loss_of(job.model, 0).backward();
  job.model->to(at::kDouble);
  job.model->to(at::kFloat);
  expect_error("was cast or replaced", [&] { loss_of(job.model, 0); });
  Net parted;
  parted->blocks[1]->up->weight.set_data(parted->blocks[0]->up->weight);
  expect_error("on the same memory", [&] { job.keeper.shard(parted); });
}

}  // namespace
}  // namespace shardkeep
