// A tensor that is made by rearranging the elements of stored ones, as when a library saves fused
// experts one by one. docs/reference/format.md has its JSON.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "base/json.h"
#include "state/state.h"

namespace shardkeep {

// With no parts it is the stored tensor that `info` names.
struct Conversion {
  TensorInfo info;
  std::vector<Conversion> parts;
  // Either the parts are joined along this dimension, or it is a view of the one part's elements in
  // row-major order.
  std::optional<std::size_t> joined_along;
  Shape strides;
  std::int64_t offset = 0;

  bool is_stored() const { return parts.empty(); }
  // Each once.
  std::vector<TensorInfo> sources() const;
};

// `find` gives a stored tensor by a name of it, and null for one that is missing; then there is no
// result. Throws an Error with SK_ERROR_DAMAGED for a conversion that is impossible.
std::optional<Conversion> read_conversion(
    const Json& json, const std::function<const TensorInfo*(const std::string&)>& find);

// Fills a box of a stored tensor on the host.
using ReadBox = std::function<void(const TensorInfo& stored, const View& destination)>;

// Likewise for a converted one, with a few MiB of memory besides, whatever its size.
void read_converted(const Conversion& conversion, const View& destination, const ReadBox& read);

// Packs `count` elements of a stored tensor, from `begin` on in row-major order.
using ReadElements = std::function<void(const TensorInfo& stored, std::int64_t begin,
                                        std::int64_t count, std::byte* packed)>;

// All of its elements in row-major order. `read` gives elements of `element_bytes` each.
std::vector<std::byte> convert(const Conversion& conversion, std::int64_t element_bytes,
                               const ReadElements& read);

}  // namespace shardkeep
