// What one rank holds of the tracked objects. Descriptions are owned; tensor memory is borrowed.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "base/wire.h"
#include "device/device.h"
#include "shardkeep/box.hpp"
#include "shardkeep/dtype.hpp"
#include "shardkeep/trainer.h"

namespace shardkeep {

// Limits on a global tensor, which keep all arithmetic on offsets within 64 bits.
inline constexpr std::size_t kMaxDimensions = 64;
inline constexpr std::int64_t kMaxElements = std::int64_t{1} << 48;

struct TensorInfo {
  std::string name;
  DType dtype;
  Shape shape;

  std::int64_t bytes() const { return element_count(shape) * dtype.bytes; }
  bool operator==(const TensorInfo&) const = default;
  SHARDKEEP_FIELDS(name, dtype, shape)
};

template <>
struct WireForm<DType> {
  static std::string_view to(const DType& dtype) { return dtype.name; }
  static DType from(std::string_view name) {
    const DType* dtype = find_dtype(name);
    WireReader::require(dtype != nullptr);
    return *dtype;
  }
};

// Throws an Error with `code` for an unknown dtype or a shape past the limits.
TensorInfo make_tensor_info(std::string name, std::string_view dtype, Shape shape,
                            std::uint32_t code);

// A box of a global tensor, somewhere in memory.
struct View {
  std::byte* data = nullptr;  // the box's first element
  Box box;
  Shape strides;  // in elements
  std::int64_t element_bytes = 0;
  Device* device = nullptr;  // null for the host

  static View packed(std::byte* data, Box box, std::int64_t element_bytes);
  // The view of a box inside this one.
  View part(const Box& inner) const;
  bool is_packed() const;
  std::int64_t bytes() const { return box.volume() * element_bytes; }
};

// The views of `count` elements of a box in row-major order, from `begin` on, that lie at `data`.
std::vector<View> packed_views(std::byte* data, const Box& box, std::int64_t begin,
                               std::int64_t count, std::int64_t element_bytes);

// The ranks that describe a sharded tensor are its holders, which may be any group. `replicas` of
// them have this same part. A rank may have several parts under one name.
struct Tensor {
  TensorInfo info;
  std::uint32_t spread = SK_SPREAD_REPLICATED;
  bool frozen = false;
  std::uint32_t replica = 0;
  std::uint32_t replicas = 1;
  bool finds_replicas = false;  // so those two, and `holders`, are for core to set
  std::uint32_t holders = 0;
  // One view for a box, several for a flat range, none if the rank holds no element.
  std::vector<View> views;
  struct FlatRange {
    std::int64_t begin = 0;
    std::int64_t count = 0;
  };
  std::optional<FlatRange> flat;
  bool replicas_differ = false;
};

struct Alias {
  std::string name;
  std::string target;
  SHARDKEEP_FIELDS(name, target)
};

struct Value {
  std::string name;
  std::string json;
  std::uint32_t spread = SK_SPREAD_REPLICATED;
  SHARDKEEP_FIELDS(name, json, spread)
};

struct Span {
  const std::byte* data = nullptr;
  std::uint64_t bytes = 0;
  Device* device = nullptr;
};

struct Object {
  std::string name;
  std::uint32_t kind = SK_KIND_OTHER;
  std::uint32_t flags = 0;
  std::string distributed_type;
  std::string layout;
  std::vector<Tensor> tensors;
  std::vector<Alias> aliases;
  std::vector<Value> values;
  std::vector<Span> spans;
  std::uint64_t version = 0;
  std::uint64_t writes = 0;
  std::uint64_t kept_bytes = 0;
  std::uint64_t names_hash = 0;

  bool has(std::uint32_t flag) const { return (flags & flag) != 0; }

  // A copy with only the tensors and values of these spreads. An alias goes with its target.
  Object only(const std::set<std::uint32_t>& spreads) const;
  // The same, but they are moved out of this one.
  Object take(const std::set<std::uint32_t>& spreads);
};

using State = std::vector<Object>;

std::set<Device*> devices_of(const State& state);

// "model/head.weight", and where this part of it begins unless it is the whole.
std::string show_part(const Tensor& tensor);

// "model" for "model/head.weight".
std::string_view object_of(std::string_view name);

// "head.weight" for "model/head.weight".
std::string_view key_of(std::string_view name);

}  // namespace shardkeep
