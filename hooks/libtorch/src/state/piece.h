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
  bool has_owners = false;  // which hold it whole and in its shape; other ranks have none of it
  bool replicas_differ = false;
};

// What this rank holds of a tensor.
struct Piece {
  at::Tensor local;
  std::optional<Shard> shard;  // none if that is all of it

  at::IntArrayRef shape() const { return shard ? shard->shape : local.sizes(); }
  bool is_declared() const { return shard && !shard->boxes.empty(); }
  bool has_owners() const { return shard && shard->has_owners; }
  bool is_elsewhere() const { return has_owners() && local.numel() == 0; }
  // The same elements of a whole tensor. Not for a declared one.
  at::Tensor cut(const at::Tensor& whole) const {
    return shard ? whole.view(-1).narrow(0, shard->begin, local.numel()).view(local.sizes())
                 : whole;
  }
};

}  // namespace shardkeep::detail
