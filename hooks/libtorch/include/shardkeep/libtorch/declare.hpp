// Sharding by hand, as in Megatron: plain tensors that are parts of global ones.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <string>
#include <vector>

#include "shardkeep/libtorch/error.hpp"

namespace shardkeep {

// Each member has a number for each dimension of the global tensor.
struct ShardBox {
  std::vector<std::int64_t> offsets;  // in the global tensor
  std::vector<std::int64_t> sizes;
  std::vector<std::int64_t> local_offsets;  // in this rank's tensor
};

struct Declaration {
  std::vector<std::int64_t> shape;  // of the global tensor; by default the tensor's own
  // At most one of these two: where the tensor begins in the global one, or each of its parts.
  std::vector<std::int64_t> offsets;
  std::vector<ShardBox> boxes;
  std::string name;  // the global tensor's key in the model, if that is not the tensor's own
};

// Says that a parameter or a buffer is a part of a global tensor, whose leading dimensions it may
// lack. Optimizer state follows it. Ranks that hold the same box are replicas, whose values must be
// equal. Call it before Keeper::track, and on every rank for at least one tensor of the model.
// Throws Error, and changes nothing, if a box lies outside either tensor.
void declare_shard(const at::Tensor& tensor, Declaration declaration = {});

}  // namespace shardkeep
