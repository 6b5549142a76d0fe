// The tensors of a transformer whose rows are cut among a job's ranks.
#pragma once

#include <array>
#include <functional>

#include "state/state.h"

namespace shardkeep {

struct LargeModel {
  int tensors = 1000;
  int ranks = 1;
  // The first of them have one row of each tensor, since they copy and write their bytes.
  int small_ranks = 1;
  std::int64_t rows = 1;   // of each of the others
  std::int64_t width = 1;  // of the narrowest matrix
  bool has_equal_layers = true;

  Shape shape_of(int tensor) const {
    constexpr std::array kWidths{0, 1, 1, 1, 2, 0, 3, 3, 4};  // a layer's norms and matrices
    const std::int64_t height = first_row_of(ranks);
    const std::int64_t columns =
        has_equal_layers ? kWidths[tensor % kWidths.size()] * width : width + tensor;
    return columns == 0 ? Shape{height} : Shape{height, columns};
  }

  std::int64_t first_row_of(int rank) const {
    return std::min(rank, small_ranks) + std::max(0, rank - small_ranks) * rows;
  }

  // Those rows of every tensor. They lie one after another from `memory` on, unless that is null.
  Object part(std::int64_t first_row, std::int64_t end_row, std::byte* memory = nullptr) const {
    Object model{"model", SK_KIND_MODEL, SK_OBJECT_SHARDED, "dtensor"};
    for (int i = 0; i < tensors; ++i) {
      Box box = Box::whole(shape_of(i));
      Tensor& tensor = model.tensors.emplace_back(
          Tensor{make_tensor_info(fmt::format("model/layers.{}.attention.weight", i), "F32",
                                  box.sizes, SK_ERROR_CALL),
                 SK_SPREAD_SHARDED});
      box.offsets[0] = first_row;
      box.sizes[0] = end_row - first_row;
      tensor.views.push_back(View::packed(memory, std::move(box), sizeof(float)));
      if (memory != nullptr) memory += tensor.views[0].bytes();
    }
    return model;
  }

  Object part_of(int rank, std::byte* memory = nullptr) const {
    return part(first_row_of(rank), first_row_of(rank + 1), memory);
  }

  std::int64_t bytes_of_a_row() const {
    std::int64_t elements = 0;
    for (int i = 0; i < tensors; ++i) elements += element_count(shape_of(i)) / first_row_of(ranks);
    return elements * static_cast<std::int64_t>(sizeof(float));
  }
};

}  // namespace shardkeep
