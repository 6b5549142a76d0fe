// The character-level GPT of ../gpt.py, with the same names, so that each resumes the other.
#pragma once

#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/normalization.h>

#include <shardkeep/libtorch.hpp>

namespace gpt {

namespace nn = torch::nn;

constexpr std::int64_t kContext = 64;
constexpr std::int64_t kWidth = 96;
constexpr std::int64_t kHeads = 4;
constexpr std::int64_t kLayers = 2;
constexpr std::int64_t kVocabulary = 128;

inline nn::LayerNorm make_norm() { return nn::LayerNorm(nn::LayerNormOptions({kWidth})); }

struct BlockImpl : nn::Module {
  torch::Tensor forward(torch::Tensor x) {
    const auto parts =
        qkv(attention_norm(x)).unflatten(2, {3, kHeads, -1}).permute({2, 0, 3, 1, 4});
    const auto attended = torch::scaled_dot_product_attention(parts[0], parts[1], parts[2], {}, 0,
                                                              /*is_causal=*/true);
    x = x + mix(attended.transpose(1, 2).flatten(2));
    return x + mlp->forward(x);
  }

  nn::LayerNorm attention_norm = register_module("attention_norm", make_norm());
  nn::Linear qkv = register_module("qkv", nn::Linear(kWidth, 3 * kWidth));
  nn::Linear mix = register_module("mix", nn::Linear(kWidth, kWidth));
  nn::Sequential mlp =
      register_module("mlp", nn::Sequential(make_norm(), nn::Linear(kWidth, 4 * kWidth), nn::GELU(),
                                            nn::Linear(4 * kWidth, kWidth)));
};
using Block = shardkeep::Unit<BlockImpl>;

// Its head is tied to its embedding, and its position table is frozen.
struct GptImpl : nn::Module {
  GptImpl() {
    embedding->weight.detach().normal_(0, 0.05);
    const auto angles =
        torch::arange(kContext).unsqueeze(1) / torch::pow(100, torch::linspace(0, 1, kWidth / 2));
    positions =
        register_parameter("positions", 0.1 * torch::cat({angles.sin(), angles.cos()}, 1), false);
    for (int layer = 0; layer < kLayers; ++layer) blocks->push_back(Block());
    register_module("head", std::make_shared<nn::Module>())
        ->register_parameter("weight", embedding->weight);
  }

  // The loss of predicting each next character.
  torch::Tensor forward(const torch::Tensor& windows) {
    const auto x = blocks->forward(embedding(windows.slice(1, 0, -1)) + positions);
    const auto logits = torch::linear(norm(x), embedding->weight).to(torch::kFloat);
    return torch::cross_entropy_loss(logits.flatten(0, 1), windows.slice(1, 1).flatten());
  }

  // libtorch lists a tied weight twice, and would step it twice.
  std::vector<torch::Tensor> distinct_parameters() const {
    auto all = named_parameters();
    all.erase("head.weight");
    return all.values();
  }

  torch::Tensor positions;
  nn::Embedding embedding = register_module("embedding", nn::Embedding(kVocabulary, kWidth));
  nn::Sequential blocks = register_module("blocks", nn::Sequential());
  nn::LayerNorm norm = register_module("norm", make_norm());
};
using Gpt = shardkeep::Unit<GptImpl>;

}  // namespace gpt
