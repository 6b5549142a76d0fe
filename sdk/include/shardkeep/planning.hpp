// The plans that most strategies need.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <map>
#include <string>
#include <tuple>
#include <vector>

#include "shardkeep/abi.hpp"
#include "shardkeep/box.hpp"
#include "shardkeep/dtype.hpp"
#include "shardkeep/plugin.h"

namespace shardkeep {

struct Piece {
  std::size_t tensor = 0;  // index into the holdings
  Box box;
};

struct Holdings {
  std::string object;
  std::uint32_t kind = SK_KIND_OTHER;
  std::string distributed_type;
  std::vector<sk_tensor> tensors;  // borrowed for the hook

  static Holdings from_abi(const sk_holdings* source) {
    const sk_holdings holdings = read_sized(source);
    return {holdings.object, holdings.kind, holdings.distributed_type,
            read_sized_array(holdings.tensors, holdings.tensor_count)};
  }

  // The first tensor that is spread over ranks, or null.
  const sk_tensor* first_sharded() const {
    for (const sk_tensor& tensor : tensors) {
      if (tensor.spread == SK_SPREAD_SHARDED) return &tensor;
    }
    return nullptr;
  }
};

// What the rank holds of a tensor, as boxes with at least one element each.
inline std::vector<Box> held_boxes(const sk_tensor& tensor) {
  Box box = Box::whole(Shape(tensor.shape, tensor.shape + tensor.ndim));
  if ((tensor.flags & SK_TENSOR_FLAT) != 0) {
    return cut_flat_range(box, tensor.flat_begin, tensor.flat_count);
  }
  if (tensor.sizes != nullptr) {
    box.offsets.assign(tensor.offsets, tensor.offsets + tensor.ndim);
    box.sizes.assign(tensor.sizes, tensor.sizes + tensor.ndim);
  }
  return box.volume() > 0 ? std::vector<Box>{box} : std::vector<Box>{};
}

// Everything that the rank holds: the usual plan for a load.
inline std::vector<Piece> everything_held(const Holdings& holdings) {
  std::vector<Piece> pieces;
  for (std::size_t i = 0; i < holdings.tensors.size(); ++i) {
    for (Box& box : held_boxes(holdings.tensors[i])) pieces.push_back({i, std::move(box)});
  }
  return pieces;
}

// This rank's share of what it holds, so that each replica is written once and the bytes are
// balanced: the usual plan for a save. Pieces with the same replicas are laid end to end and cut
// between rows into equal runs. Frozen ones have a line of their own, so that their shares stay
// put when the optimizer's state grows.
inline std::vector<Piece> share_of_replicas(const Holdings& holdings) {
  struct Line {
    std::int64_t bytes = 0;
    std::int64_t passed = 0;
  };
  std::map<std::array<std::uint32_t, 5>, Line> lines;
  const auto line_of = [&](const sk_tensor& tensor) -> Line& {
    const std::uint32_t frozen = tensor.flags & SK_TENSOR_FROZEN;
    return lines[{tensor.spread, tensor.holders, tensor.replicas, tensor.replica, frozen}];
  };

  std::vector<Piece> held = everything_held(holdings);
  const auto found = std::stable_partition(held.begin(), held.end(), [&](const Piece& piece) {
    return holdings.tensors[piece.tensor].holders == 0;
  });
  std::stable_sort(found, held.end(), [&](const Piece& a, const Piece& b) {
    const int order = std::strcmp(holdings.tensors[a.tensor].name, holdings.tensors[b.tensor].name);
    return order != 0 ? order < 0 : a.box.offsets < b.box.offsets;
  });
  for (const Piece& piece : held) {
    const sk_tensor& tensor = holdings.tensors[piece.tensor];
    line_of(tensor).bytes += piece.box.volume() * find_dtype(tensor.dtype)->bytes;
  }

  std::vector<Piece> share;
  for (Piece& piece : held) {
    const sk_tensor& tensor = holdings.tensors[piece.tensor];
    Line& line = line_of(tensor);
    const std::int64_t replicas = std::max(tensor.replicas, 1U);
    const std::int64_t run = (line.bytes + replicas - 1) / replicas;
    const std::int64_t rows = tensor.ndim == 0 ? 1 : piece.box.sizes[0];
    const std::int64_t row_bytes = piece.box.volume() / rows * find_dtype(tensor.dtype)->bytes;
    // A row belongs to the run in which it starts.
    const auto first_row_of = [&](std::int64_t replica) {
      const std::int64_t distance = std::max<std::int64_t>(0, replica * run - line.passed);
      return std::min(rows, (distance + row_bytes - 1) / row_bytes);
    };
    const std::int64_t begin = first_row_of(tensor.replica);
    const std::int64_t end = first_row_of(tensor.replica + 1);
    line.passed += rows * row_bytes;
    if (begin == end) continue;
    if (tensor.ndim > 0) {
      piece.box.offsets[0] += begin;
      piece.box.sizes[0] = end - begin;
    }
    share.push_back(std::move(piece));
  }
  return share;
}

// A model loaded without its optimizer would be undone by the next step from the old masters.
inline std::uint32_t master_repairs(const sk_loaded& loaded) {
  return loaded.kind == SK_KIND_MODEL && loaded.weights_only != 0 ? SK_REPAIR_COPY_TO_MASTERS : 0;
}

}  // namespace shardkeep
