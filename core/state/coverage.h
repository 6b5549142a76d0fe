#pragma once

#include <optional>
#include <string>
#include <vector>

#include "shardkeep/box.hpp"

namespace shardkeep {

struct OwnedBox {
  Box box;
  std::string owner;  // for messages: a rank or a file
};

// Why the boxes are not `volume` elements of `shape`, each once; nothing if they are.
std::optional<std::string> find_coverage_fault(const Shape& shape, std::int64_t volume,
                                               std::vector<OwnedBox> boxes);

}  // namespace shardkeep
