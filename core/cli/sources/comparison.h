// How two sources differ.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "cli/sources/source.h"
#include "numbers/distance.h"

namespace shardkeep {

struct TensorDifference {
  std::string name;
  const TensorInfo* first;
  const TensorInfo* second;
  std::optional<Distance> distance;  // unless their shapes or dtypes rule that out
};

struct ValueDifference {
  std::string name;  // followed by the keys and positions that lead to the place
  std::optional<Json> first;
  std::optional<Json> second;
};

// Borrows from the sources.
struct Comparison {
  // Two checkpoints are compared by name. Against safetensors, a checkpoint counts as what an
  // export with that object and those keys would have.
  Comparison(Source& first, Source& second, const std::optional<std::string>& object,
             const Names& keys);

  bool is_same() const;

  std::size_t compared = 0;  // tensors that both have
  std::vector<TensorDifference> tensors;
  Names only_in_first;
  Names only_in_second;
  std::vector<ValueDifference> values;
  std::vector<int> ranks;  // whose own state differs
  Names warnings;

 private:
  void compare_values(const Index& first, const Index& second,
                      const std::optional<std::string>& object);
  void compare_json(const std::string& name, const Json* first, const Json* second);
  void compare_own_files(const Manifest& first, const Manifest& second);
};

}  // namespace shardkeep
