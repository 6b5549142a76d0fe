// Runs habits.txt, as test_both_drivers.py does in Python.
#include <torch/nn/utils/clip_grad.h>
#include <torch/optim/sgd.h>

#include <fstream>
#include <regex>
#include <sstream>

#include "support.h"

namespace shardkeep {
namespace {

struct OrderedImpl : NetImpl {
  Tensor middle(Tensor x, const Tensor& /*input*/) override {
    for (const char number : order) x = blocks.at(number - '0')(x);
    return x;
  }
  std::string order = "012";
};

// With no keeper, one process does the work of all ranks.
class Loop {
 public:
  explicit Loop(Keeper* keeper) : keeper_(keeper) {
    if (keeper_ == nullptr) return;
    keeper_->track("model", keeper_->shard(model_));
    keeper_->track("optimizer", optimizer_);
  }

  void act(const std::string& action) {
    const std::string verb = action.substr(0, action.find('='));
    const std::string value = action.substr(action.find('=') + 1);
    const std::map<std::string, std::function<void()>> actions{
        {"forward", [&] { pending_ = pending_ + loss(std::stoi(value)); }},
        {"backward", [&] { std::exchange(pending_, torch::zeros({})).backward(); }},
        {"blocks", [&] { first_order_ = order_ = value; }},
        {"first", [&] { first_order_ = value; }},
        {"no_sync", [&] { no_sync_.emplace(*model_, keeper_ != nullptr); }},
        {"sync", [&] { no_sync_.reset(); }},
        {"step",
         [&] { keeper_ != nullptr ? void(keeper_->step(*optimizer_)) : void(optimizer_->step()); }},
        {"zero", [&] { zero_grad(*model_); }},
        {"clip", [&] { clip(); }},
        {"freeze", [&] { set_trainable(value, false); }},
        {"thaw", [&] { set_trainable(value, true); }},
        {"evaluate", [&] { evaluate(); }},
        {"mask", [&] { weight().register_hook([](const Tensor& grad) { return grad.triu(); }); }},
        {"scale", [&] { weight().detach().mul_(2); }},
        {"bad_forward", [&] { EXPECT_THROW(model_(torch::ones(6)), c10::Error); }},
        {"bad_backward", [&] { fail_backward(); }},
        {"cast", [&] { model_->to(at::kDouble), model_->to(at::kFloat); }},
        {"outside", [&] { weight().sum().backward(); }}};
    actions.at(verb)();
  }

  TensorMap weights() {
    return keeper_ != nullptr ? keeper_->state_dict("model") : state_of(*model_);
  }

 private:
  Tensor& weight() { return model_->embed->weight; }

  Tensor loss_on(int as_rank, int batch) {
    model_->order = as_rank == 0 ? first_order_ : order_;
    const Tensor x = torch::randn({12, 5}, at::detail::createCPUGenerator(batch));
    return (model_(x.chunk(ranks())[as_rank]) - 1).square().mean();
  }

  Tensor loss(int batch) {
    if (keeper_ != nullptr) return loss_on(rank(), batch);
    Tensor sum = torch::zeros({});
    for (int other = 0; other < ranks(); ++other) sum = sum + loss_on(other, batch);
    return sum / ranks();
  }

  void clip() {
    const auto parameters = model_->parameters();
    EXPECT_GT(keeper_ != nullptr ? clip_grad_norm(parameters, 0.1)
                                 : nn::utils::clip_grad_norm_(parameters, 0.1),
              0.1);
  }

  void set_trainable(const std::string& block, bool is_trainable) {
    for (Tensor& one : model_->blocks.at(std::stoi(block))->parameters())
      one.requires_grad_(is_trainable);
  }

  void evaluate() {
    const torch::NoGradGuard no_graph;
    loss(9);
  }

  void fail_backward() {
    const Tensor input = torch::ones(5).requires_grad_();
    input.register_hook([](const Tensor&) { throw Error("a hook's own"); });
    expect_error("a hook's own", [&] { model_(input).sum().backward(); });
  }

  Keeper* keeper_;
  Unit<OrderedImpl> model_ = seeded<Unit<OrderedImpl>>();
  std::shared_ptr<optim::SGD> optimizer_ = std::make_shared<optim::SGD>(model_->parameters(), 0.05);
  std::string order_ = "012";
  std::string first_order_ = "012";
  Tensor pending_ = torch::zeros({});
  std::optional<NoSync> no_sync_;
};

void run_habit(const std::string& strategy, const Names& actions, const std::string& refusal) {
  Keeper keeper(config_for(strategy));
  Loop sharded(&keeper);
  Loop alone(nullptr);
  for (const std::string& action : actions) {
    if (&action == &actions.back() && !refusal.empty()) {
      return expect_error(refusal, [&] { sharded.act(action); });
    }
    sharded.act(action);
    alone.act(action);
  }
  sharded.act("zero");
  expect_near(sharded.weights(), alone.weights(), 1e-5);
}

TEST(Habits, GiveTheWeightsOfOneProcessOrAreRefused) {
  const std::regex form("([^#:]+): (.*?)(?: -> (.*))?");
  std::ifstream file(HABITS);
  int habits = 0;
  for (std::string line; std::getline(file, line);) {
    std::smatch parts;
    if (!std::regex_match(line, parts, form)) continue;
    std::istringstream words(parts[2]);
    const Names actions{std::istream_iterator<std::string>(words), {}};
    for (const std::string& strategy : kStrategies) {
      SCOPED_TRACE(parts.str(1) + ", under " + strategy);
      run_habit(strategy, actions, parts[3]);
    }
    ++habits;
  }
  EXPECT_GT(habits, 20);
}

}  // namespace
}  // namespace shardkeep
