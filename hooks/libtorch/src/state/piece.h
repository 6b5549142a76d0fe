#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <vector>

namespace shardkeep::detail {

// Where a flat slice lies in its tensor.
struct Shard {
  std::vector<std::int64_t> shape;
  std::int64_t begin = 0;
  std::uint32_t replica = 0;
  std::uint32_t replicas = 1;
};

// What this rank holds of a tensor.
struct Piece {
  at::Tensor local;
  std::optional<Shard> shard;  // none if that is all of it

  at::IntArrayRef shape() const { return shard ? shard->shape : local.sizes(); }
  // The same elements of a whole tensor.
  at::Tensor cut(const at::Tensor& whole) const {
    return shard ? whole.view(-1).narrow(0, shard->begin, local.numel()) : whole;
  }
};

}  // namespace shardkeep::detail
