// Every rank runs every test, in one order and in one directory. test_libtorch.py starts them.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <gtest/gtest.h>
#include <torch/nn/modules/container/modulelist.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/normalization.h>
#include <torch/optim/adamw.h>

#include "shardkeep/libtorch.hpp"

namespace shardkeep {

namespace nn = torch::nn;
namespace optim = torch::optim;
using torch::Tensor;
using Names = std::vector<std::string>;

inline const Names kStrategies{
    "ddp",           "zero 1",    "zero 2", "zero 3", "zero 1 parameters", "zero 3 parameters",
    "shard_grad_op", "full_shard"};

inline int rank() { return World::from_environment()->rank(); }
inline int ranks() { return World::from_environment()->ranks(); }
inline bool is_last_rank() { return rank() == ranks() - 1; }
inline void barrier() { World::from_environment()->group()->barrier()->wait(); }

// With a directory of checkpoints for this test and strategy.
inline Config config_for(const std::string& strategy, const std::string& more = "") {
  const std::size_t space = strategy.find(' ');
  std::string options = space == strategy.npos ? "" : R"("stage":)" + strategy.substr(space, 2);
  if (strategy.ends_with("parameters")) options += R"(, "split": "parameters")";
  return {.json =
              c10::str(R"({"strategy": {"name": ")", strategy.substr(0, space),
                       R"(", "options": {)", options, "}", more, R"(}, "checkpoint": {"dir": ")",
                       testing::UnitTest::GetInstance()->current_test_info()->name(), "/", strategy,
                       R"("}})")};
}

inline void expect_error(const std::string& wanted, const std::function<void()>& call) {
  try {
    call();
    ADD_FAILURE() << "no error says " << wanted;
  } catch (const Error& error) {
    EXPECT_NE(std::string(error.what()).find(wanted), std::string::npos) << error.what();
  }
}

inline TensorMap state_of(const nn::Module& model) {
  TensorMap state;
  for (const auto& tensors : {model.named_parameters(), model.named_buffers()}) {
    for (const auto& item : tensors) state[item.key()] = item->detach().clone();
  }
  return state;
}

inline void expect_near(const TensorMap& actual, const TensorMap& expected, double tolerance) {
  ASSERT_EQ(actual.size(), expected.size());
  for (const auto& [key, tensor] : expected) {
    ASSERT_EQ(actual.at(key).sizes(), tensor.sizes()) << key;
    EXPECT_LE((actual.at(key) - tensor).abs().max().item<double>(), tolerance) << key;
  }
}

// As in test_sharding.py.
struct BlockImpl : nn::Module {
  Tensor forward(const Tensor& x) { return x + down(up(norm(x)).tanh()); }

  nn::LayerNorm norm = register_module("norm", nn::LayerNorm(nn::LayerNormOptions({7})));
  nn::Linear up = register_module("up", nn::Linear(7, 45));
  nn::Linear down = register_module("down", nn::Linear(45, 7));
};
using Block = Unit<BlockImpl>;

struct NetImpl : nn::Module {
  NetImpl() { register_module("blocks", nn::ModuleList(blocks[0], blocks[1], blocks[2])); }

  virtual Tensor middle(Tensor x, const Tensor& /*input*/) {
    for (Block& block : blocks) x = block(x);
    return x;
  }
  Tensor forward(const Tensor& input) {
    return head(middle(torch::dropout(embed(input), dropout, is_training()), input));
  }

  double dropout = 0;
  nn::Linear embed = register_module("embed", nn::Linear(5, 7));
  std::array<Block, 3> blocks;
  nn::Linear head = register_module("head", nn::Linear(7, 1));
};
using Net = Unit<NetImpl>;

template <typename Model>
Model seeded(int seed = 0) {
  torch::manual_seed(seed);
  return Model();
}

inline Tensor batch_of(std::int64_t step) {
  return torch::randn({12, 5}, at::detail::createCPUGenerator(step));
}

template <typename Model>
Tensor loss_on(Model& model, const Tensor& x) {
  return (model(x).to(at::kFloat) - x.sum(1, true).sin()).square().mean();
}

template <typename Model>
Tensor loss_of(Model& model, std::int64_t step, bool alone = false) {
  return loss_on(model, alone ? batch_of(step) : batch_of(step).chunk(ranks())[rank()]);
}

// Of each parameter once.
inline std::shared_ptr<optim::AdamW> make_optimizer(const nn::Module& model) {
  std::vector<Tensor> distinct;
  for (const Tensor& parameter : model.parameters()) {
    const auto is_it = [&](const Tensor& other) { return other.is_same(parameter); };
    if (std::none_of(distinct.begin(), distinct.end(), is_it)) distinct.push_back(parameter);
  }
  return std::make_shared<optim::AdamW>(distinct,
                                        optim::AdamWOptions(0.003).eps(1e-3).weight_decay(0.5));
}

// Goes on to step `last`, and returns the losses.
template <typename Model>
std::vector<double> train(Keeper& keeper, Model& model, optim::Optimizer& optimizer,
                          std::int64_t last, const std::function<void()>& after_step = nullptr) {
  std::vector<double> losses;
  while (keeper.step() < last) {
    optimizer.zero_grad();
    const Tensor loss = loss_of(model, keeper.step());
    loss.backward();
    losses.push_back(loss.item<double>());
    keeper.step(optimizer);
    if (after_step) after_step();
    keeper.mark();
  }
  return losses;
}

// The weights of one process with the whole batch, and no keeper.
template <typename Model>
TensorMap twin(int steps) {
  auto model = seeded<Model>();
  const auto optimizer = make_optimizer(*model);
  for (int step = 0; step < steps; ++step) {
    optimizer->zero_grad();
    loss_of(model, step, true).backward();
    optimizer->step();
  }
  return state_of(*model);
}

// Each rank makes other weights, and gets those of rank 0.
template <typename Model>
struct Job {
  explicit Job(const Config& config, const ShardOptions& options = {})
      : keeper(config), model(keeper.shard(seeded<Model>(rank()), options)) {
    keeper.track("model", model);
    keeper.track("optimizer", optimizer);
  }
  std::vector<double> train_to(std::int64_t last, const std::function<void()>& then = nullptr) {
    return train(keeper, model, *optimizer, last, then);
  }

  Keeper keeper;
  Model model;
  std::shared_ptr<optim::AdamW> optimizer = make_optimizer(*model);
};

}  // namespace shardkeep
