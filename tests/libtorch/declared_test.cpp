// Sharding by hand, against a twin that has the whole tensors.
#include "support.h"

namespace shardkeep {
namespace {

// One of `parts`, with its experts numbered from 0. The only part declares nothing. Each tensor
// fills whole SIMD registers, so that all layouts round alike. test_libtorch.py has it too.
struct ByHand : nn::Module {
  explicit ByHand(std::int64_t part = 0, std::int64_t parts = 1, int seed = 0) {
    const at::Generator generator = at::detail::createCPUGenerator(seed);
    const auto random = [&](at::IntArrayRef shape) { return torch::randn(shape, generator); };
    const auto add = [&](const std::string& key, const Tensor& value, const Declaration& where) {
      const Tensor weight = register_parameter(key, value.clone(at::MemoryFormat::Contiguous));
      if (parts > 1) declare_shard(weight, where);
    };
    const std::int64_t width = 16 / parts;
    const std::int64_t begin = part * width;
    norm = register_parameter("norm", random({64}));
    add("column", random({16, 8}).narrow(0, begin, width), {{16, 8}, {begin, 0}});
    add("row", random({8, 16}).narrow(1, begin, width), {{8, 16}, {0, begin}});
    add("gate_up", random({2, 16, 8}).narrow(1, begin, width).flatten(0, 1),
        {.shape = {32, 8},
         .boxes = {{{begin, 0}, {width, 8}, {0, 0}}, {{16 + begin, 0}, {width, 8}, {width, 0}}}});
    const Tensor experts = random({4, 8, 8});
    const Tensor stacked = random({4, 8, 8});
    if (parts == 1) register_parameter("stacked", stacked);
    for (std::int64_t own = 0; own < 4 / parts; ++own) {
      const std::int64_t number = part * 4 / parts + own;
      add(c10::str("expert", own), experts[number], {.name = c10::str("expert", number)});
      if (parts == 1) continue;
      add(c10::str("slice", own), stacked[number], {{4, 8, 8}, {number, 0, 0}, {}, "stacked"});
    }
    table = register_buffer("table", random({16}).narrow(0, begin, width).clone());
    if (parts > 1) declare_shard(table, {{16}, {begin}});
    count = register_buffer("count", torch::zeros({}));
  }

  Tensor norm;
  Tensor table;
  Tensor count;
};

// With a group for the norm, and one for the rest.
std::shared_ptr<optim::AdamW> two_groups(const ByHand& model, double norm_rate = 0.5) {
  const std::vector<Tensor> all = model.parameters();
  auto optimizer = std::make_shared<optim::AdamW>(std::vector(all.begin() + 1, all.end()), 0.1);
  optimizer->add_param_group({{model.norm}, std::make_unique<optim::AdamWOptions>(norm_rate)});
  return optimizer;
}

// Each element's gradient depends on that element alone.
void run_backward(ByHand& model) {
  model.zero_grad();
  for (const Tensor& weight : model.parameters()) weight.square().sum().backward();
  model.table += 1;
  model.count += 1;
}

// Under the names that a checkpoint has for an undeclared model.
TensorMap with_moments(const ByHand& model, const optim::AdamW& optimizer) {
  TensorMap state;
  for (const auto& [key, tensor] : state_of(model)) state["model/" + key] = tensor;
  for (const auto& [key, weight] : model.named_parameters().pairs()) {
    const auto& own =
        dynamic_cast<optim::AdamWParamState&>(*optimizer.state().at(weight.unsafeGetTensorImpl()));
    state["optimizer/" + key + "/exp_avg"] = own.exp_avg().clone();
    state["optimizer/" + key + "/exp_avg_sq"] = own.exp_avg_sq().clone();
  }
  return state;
}

TensorMap whole_twin(int steps) {
  ByHand model;
  const auto optimizer = two_groups(model);
  for (int step = 0; step < steps; ++step) {
    run_backward(model);
    optimizer->step();
  }
  return with_moments(model, *optimizer);
}

TensorMap read_without_generators(const std::filesystem::path& path) {
  TensorMap tensors = read(path);
  std::erase_if(tensors, [](const auto& one) { return one.first.starts_with('@'); });
  return tensors;
}

struct JobByHand {
  explicit JobByHand(int seed = 0, double norm_rate = 0.5)
      : model(std::make_shared<ByHand>(rank(), ranks(), seed)),
        optimizer(two_groups(*model, norm_rate)) {
    keeper.track("model", model);
    keeper.track("optimizer", optimizer);
  }

  void train_to(
      std::int64_t last, const std::function<void()>& before_step = [] {}) {
    while (keeper.step() < last) {
      barrier();  // as a forward's collectives would
      run_backward(*model);
      before_step();
      keeper.step(*optimizer);
      keeper.mark();
    }
  }

  Keeper keeper{config_for("auto")};
  std::shared_ptr<ByHand> model;
  std::shared_ptr<optim::AdamW> optimizer;
};

TEST(Declared, OneRankSavesTheWholeTensorsAndTheirMoments) {
  {
    JobByHand job;
    job.train_to(3);
    if (is_last_rank()) job.keeper.save("declared");
    job.train_to(5);
    if (rank() == 0) {
      EXPECT_TRUE(job.keeper.state_dict("model").at("row").equal(whole_twin(5).at("model/row")));
    }
  }
  expect_near(read_without_generators("declared"), whole_twin(3), 0);

  JobByHand resumed(1, 0);
  EXPECT_EQ(resumed.keeper.load("declared"), 3);
  resumed.train_to(6);
  resumed.keeper.save("resumed").wait();
  expect_near(read_without_generators("resumed"), whole_twin(6), 0);
}

TEST(Declared, APartThatMissedAStepKeepsItsOwnCount) {
  std::map<bool, TensorMap> ends;
  for (const bool resumes : {false, true}) {
    JobByHand job(resumes);
    if (resumes) {
      job.keeper.load();
    } else {
      job.train_to(1);
      job.train_to(2, [&] {
        job.model->named_parameters()[c10::str("slice", 1 - rank())].mutable_grad().reset();
      });
      if (rank() == 0) job.keeper.save();
    }
    job.train_to(4);
    ends[resumes] = with_moments(*job.model, *job.optimizer);
  }
  expect_near(ends[true], ends[false], 0);
}

TEST(Declared, ReplicasThatDifferCommitNothing) {
  Keeper keeper(config_for("auto"));
  const auto model = std::make_shared<ByHand>(rank(), ranks());
  model->norm.detach()[7] += rank();
  keeper.track("model", model);
  expect_error("rank 0 and rank 1 both hold model/norm", [&] { keeper.save("differs").wait(); });
  EXPECT_FALSE(std::filesystem::exists("differs"));
}

TEST(Declared, ExpertsWithoutGlobalNamesStopTheFirstStep) {
  JobByHand job;
  declare_shard(job.model->named_parameters()["expert0"]);
  expect_error("rank 0 and rank 1 both hold expert0", [&] { job.train_to(1); });
}

TEST(Declared, PaddingIsNeitherSavedNorLoaded) {
  Keeper keeper(config_for("auto"));
  const auto track_padded = [&](double value, at::ScalarType dtype) {
    const auto model = std::make_shared<nn::Module>();
    Tensor table = model->register_buffer("table", torch::full({4}, value, dtype));
    declare_shard(table, {.shape = {4}, .boxes = {{{2 * rank()}, {2}, {1}}}});
    keeper.track("model", model);
    return table;
  };
  track_padded(rank(), at::kFloat);
  EXPECT_TRUE(read(keeper.save().wait()).at("model/table").equal(torch::tensor({0., 0., 1., 1.})));
  const Tensor table = track_padded(9, at::kDouble);
  keeper.load();
  EXPECT_TRUE(table.equal(torch::tensor({9, rank(), rank(), 9}).to(at::kDouble)));
}

TEST(Declared, ExpertsMayLieBesideAModuleThatTheKeeperShards) {
  Keeper keeper(config_for("full_shard"));
  const auto model = std::make_shared<nn::Module>();
  Net dense = keeper.shard(seeded<Net>());
  model->register_module("dense", dense.ptr());
  const Tensor expert = model->register_parameter("expert", torch::full({2}, 1.0 * rank()));
  declare_shard(expert, {.name = c10::str("expert", rank())});
  expect_error("shard() has placed", [&] { declare_shard(dense->head->weight); });
  const auto optimizer = make_optimizer(*model);
  keeper.track("model", model);
  keeper.track("optimizer", optimizer);
  train(keeper, dense, *optimizer, 2);
  if (rank() == 0) keeper.save().wait();
  const std::vector<double> losses = train(keeper, dense, *optimizer, 4);
  EXPECT_EQ(keeper.load(), 2);
  EXPECT_EQ(train(keeper, dense, *optimizer, 4), losses);
  EXPECT_TRUE(keeper.state_dict("model").at("expert1").equal(torch::ones(2)));
}

TEST(Declared, WhatIsImpossibleIsRefused) {
  const std::vector<std::pair<Declaration, std::string>> cases{
      {{{8, 3}, {5, 0}, {}, "w"},
       "w is declared to hold [4, 3] at [5, 0], which lies outside its global shape, [8, 3]"},
      {{{8, 3}, {-1, 0}}, "outside its global shape"},
      {{{8, 3}, {INT64_MAX, 0}}, "outside its global shape"},
      {{{8, 3}, {4}}, "a number for each global dimension"},
      {{{12}}, "a number for each global dimension"},
      {{{8, 3}, {}, {{{0, 0}, {4, 3}, {1, 0}}}}, "outside its local shape, [4, 3]"},
      {{{8, 3}, {}, {{{0, 0}, {2, 3}, {0, 0}}, {{4, 0}, {2, 3}, {1, 0}}}}, "overlap in its own"},
      {{{8, 3}, {0, 0}, {{{0, 0}, {4, 3}, {0, 0}}}}, "offsets or boxes, and not both"}};
  for (const auto& one : cases) {
    expect_error(one.second, [&] { declare_shard(torch::empty({4, 3}), one.first); });
  }
  expect_error("an undefined tensor", [] { declare_shard(Tensor()); });

  Keeper keeper(config_for("auto"));
  const Net net;
  declare_shard(net->head->weight);
  expect_error("shard() takes whole tensors", [&] { keeper.shard(net); });
  net->head->weight.set_data(torch::zeros(3));
  expect_error("was [1, 7] when it was declared and is now [3]", [&] { keeper.track("net", net); });
}

TEST(Declared, TheManualsExampleSavesWholeTensors) {
  struct Layer : nn::Module {
    Layer() {
      register_module("experts", nn::ModuleList(experts[0], experts[1], experts[2], experts[3]));
    }
    static nn::Linear linear(int in, int out) {
      return nn::Linear(nn::LinearOptions(in, out).bias(false));
    }

    nn::Linear column = register_module("column", linear(256, 512));
    nn::Linear row = register_module("row", linear(512, 256));
    nn::Linear gate_up = register_module("gate_up", linear(256, 1024));
    std::array<nn::Linear, 4> experts{linear(2, 2), linear(2, 2), linear(2, 2), linear(2, 2)};
  };
  Keeper keeper(config_for("auto"));
  const std::int64_t rank = keeper.world().rank();
  const auto model = std::make_shared<Layer>();
  const auto optimizer = make_optimizer(*model);
#include "declare_example.inc"
  const TensorMap saved = read(keeper.save().wait());
  EXPECT_EQ(saved.at("model/gate_up.weight").size(0), 2048);
  EXPECT_TRUE(saved.contains("model/experts.7.weight"));
}

// In one process, after those. Python has loaded the first checkpoint and saved the second.
TEST(Crossing, TakesDeclaredShardsWhole) {
  for (const char* path : {"declared", "from_python"}) {
    SCOPED_TRACE(path);
    JobByHand job(1, 0);
    EXPECT_EQ(job.keeper.load(path), 3);
    expect_near(with_moments(*job.model, *job.optimizer), whole_twin(3), 0);
    job.train_to(5);
    expect_near(with_moments(*job.model, *job.optimizer), whole_twin(5), 0);

    job.keeper.track("optimizer", make_optimizer(*job.model));
    expect_error("saved with different options", [&] { job.keeper.load(path); });
    job.keeper.track("optimizer", std::make_shared<optim::AdamW>(std::vector{job.model->norm}));
    expect_error("in only one of them, such as column", [&] { job.keeper.load(path); });
  }
  JobByHand twin;
  twin.train_to(3);
  twin.keeper.save("twin").wait();
}

TEST(Crossing, CutsWholeTensorsIntoDeclaredShards) {
  for (const std::string path : {"twin", "from_python"}) {
    JobByHand job(1, 0);
    EXPECT_EQ(job.keeper.load(path), 3);
    job.train_to(5);
    expect_near(read_without_generators(job.keeper.save(path + "-5").wait()), whole_twin(5), 0);
  }
}

}  // namespace
}  // namespace shardkeep
