// What declare_shard() has been told. Any thread may ask.
#pragma once

#include <torch/nn/module.h>

#include <optional>
#include <string>

#include "state/piece.h"

namespace shardkeep::detail {

// None if the tensor is not declared. Throws if it has changed its shape since.
std::optional<Shard> declared_shard(const at::Tensor& tensor);

// The key under which a tensor is stored, given the one that it has in its model.
std::string global_key(const at::Tensor& tensor, const std::string& own_key);

// Whether any of its tensors is declared, so that other ranks may have other ones.
bool is_split(const torch::nn::Module& model);

}  // namespace shardkeep::detail
