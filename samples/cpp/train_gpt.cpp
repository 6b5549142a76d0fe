// Trains a small GPT on a text file. shardkeep.toml alone chooses how it is sharded, and a new
// start resumes the newest checkpoint.
//
//   torchrun --standalone --nproc-per-node 2 --no-python train_gpt TEXT_FILE STEPS
#include <ATen/CPUGeneratorImpl.h>
#include <torch/optim/adamw.h>

#include <cstdio>
#include <fstream>
#include <iterator>

#include "gpt.hpp"

namespace {

constexpr std::int64_t kBatch = 24;  // over all ranks
constexpr std::int64_t kReportEvery = 10;
constexpr std::int64_t kSaveEvery = 50;

// The file's ASCII characters.
torch::Tensor read_tokens(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) throw std::runtime_error("cannot read " + path);
  const std::vector<std::uint8_t> bytes(std::istreambuf_iterator<char>(file), {});
  const auto all = torch::tensor(bytes, torch::kLong);
  auto tokens = all.masked_select(all < gpt::kVocabulary);
  if (tokens.numel() <= gpt::kContext) throw std::runtime_error(path + " has too little text");
  return tokens;
}

// A step's windows of the text, whatever the number of ranks that share them.
torch::Tensor batch(const torch::Tensor& tokens, std::int64_t step) {
  const auto starts = torch::randint(tokens.numel() - gpt::kContext, {kBatch, 1},
                                     at::detail::createCPUGenerator(step), torch::kLong);
  return tokens.take(starts + torch::arange(gpt::kContext + 1));
}

void train(const torch::Tensor& tokens, std::int64_t steps) {
  shardkeep::Keeper keeper;
  const int rank = keeper.world().rank();
  torch::manual_seed(0);
  gpt::Gpt model = keeper.shard(gpt::Gpt());
  const auto parameters = model->distinct_parameters();
  const auto optimizer = std::make_shared<torch::optim::AdamW>(parameters, 3e-3);
  keeper.track("model", model);
  keeper.track("optimizer", optimizer);

  for (std::int64_t step = keeper.load() + 1; step <= steps; ++step) {
    const auto loss = model(batch(tokens, step).tensor_split(keeper.world().ranks())[rank]);
    loss.backward();
    shardkeep::clip_grad_norm(parameters, 1);
    keeper.step(*optimizer);
    optimizer->zero_grad();
    keeper.mark();
    if (rank != 0) continue;
    if (step % kReportEvery == 0) std::printf("  step %ld: loss %.3f\n", step, loss.item<double>());
    if (step % kSaveEvery == 0 || step == steps) keeper.save();
  }
  keeper.close();
}

}  // namespace

int main(int argc, char** argv) {
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  if (argc != 3 || std::atoll(argv[2]) < 1) {
    std::fputs("usage: train_gpt TEXT_FILE STEPS\n", stderr);
    return 2;
  }
  try {
    train(read_tokens(argv[1]), std::atoll(argv[2]));
  } catch (const std::exception& error) {
    std::fprintf(stderr, "train_gpt: %s\n", error.what());
    return 1;
  }
}
