// What ranks hold of an object, and saves and loads of that by a plugin's plans, in memory.
#pragma once

#include <cstddef>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "cli/conformance/candidate.h"
#include "shardkeep/sharding.h"

namespace shardkeep::conformance {

using Bytes = std::vector<std::byte>;

// Whole tensors in row-major order, by name.
using WholeTensors = std::map<std::string, Bytes>;

// One rank's part of an object. Each tensor has room for all of it, and its views lie in that room.
class Holding {
 public:
  Holding() = default;
  Holding(std::uint32_t kind, const std::string& distributed_type);
  Holding(Holding&&) = default;
  Holding& operator=(Holding&&) = default;

  // Each returns the tensor, zeroed, and valid until the next is added.
  Tensor& add_whole(const std::string& key, const char* dtype, const Shape& shape);
  Tensor& add_box(const std::string& key, const char* dtype, const Shape& shape, const Box& box);
  Tensor& add_flat(const std::string& key, const char* dtype, const Shape& shape,
                   Tensor::FlatRange range);
  Tensor& add_masters(const std::string& key, const Shape& shape, const sk_placement& placement);

  const Object& object() const { return object_; }
  // What it holds of a tensor that is whole or a flat range, from that element on.
  std::span<std::byte> run(std::size_t tensor, std::int64_t begin, std::int64_t count) {
    const std::int64_t width = object_.tensors.at(tensor).info.dtype.bytes;
    return std::span(rooms_[tensor]).subspan(begin * width, count * width);
  }

  // Copies in the parts that it holds.
  void fill(WholeTensors& tensors);
  // The name of a tensor whose part differs from these.
  std::optional<std::string> find_difference(WholeTensors& tensors) const;

 private:
  Object object_;
  std::vector<Bytes> rooms_;
};

// The object as core gives it to plan_save if the ranks from `first_caller` on have called.
Object offered_to_save(const Object& object, int rank, int ranks, int first_caller);

// Fails the check unless the plans cover each tensor once.
WholeTensors save(const Strategies& strategies, const std::vector<Holding>& holdings,
                  int first_caller);

void load(Strategy& strategy, Holding& holding, WholeTensors& saved);

}  // namespace shardkeep::conformance
