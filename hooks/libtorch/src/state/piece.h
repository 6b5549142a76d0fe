#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <vector>

#include "shardkeep/libtorch/declare.hpp"

namespace shardkeep::detail {

// Where a flat slice, or else each of the declared boxes, lies in its tensor.
struct Shard {
  std::vector<std::int64_t> shape;
  std::int64_t begin = 0;
  std::uint32_t replica = 0;
  std::uint32_t replicas = 1;
  std::vector<ShardBox> boxes;
};

// What this rank holds of a tensor.
struct Piece {
  at::Tensor local;
  std::optional<Shard> shard;  // none if that is all of it

  at::IntArrayRef shape() const { return shard ? shard->shape : local.sizes(); }
  bool is_declared() const { return shard && !shard->boxes.empty(); }
  // The same elements of a whole tensor. Not for a declared one.
  at::Tensor cut(const at::Tensor& whole) const {
    return shard ? whole.view(-1).narrow(0, shard->begin, local.numel()) : whole;
  }
};

}  // namespace shardkeep::detail
