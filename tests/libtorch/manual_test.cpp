// The example in docs/libtorch.md, as it stands there.
#include "support.h"

namespace {

using shardkeep::BlockImpl;

struct GptImpl : shardkeep::NetImpl {
  torch::Tensor forward(const torch::Tensor& input) {
    return NetImpl::forward(input).square().mean();
  }
};

torch::Tensor batch(std::int64_t step) {
  return torch::randn({2, 5}, at::detail::createCPUGenerator(step));
}

TEST(Manual, TheExampleTrainsAndSaves) {
#include "guide_example.inc"
  static_assert(std::is_same_v<Block, shardkeep::Block>);
  EXPECT_TRUE(std::filesystem::exists("checkpoints/checkpoint-1000/shardkeep.json"));
}

}  // namespace
