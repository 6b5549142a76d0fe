// Fields as the values of docs/reference/format.md, which Python reads and writes too.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "shardkeep/libtorch/fields.hpp"
#include "state/description.h"

namespace shardkeep::detail {

using TensorSink = std::function<void(const std::string& name, const at::Tensor& tensor)>;

// An undefined tensor is null.
Json encode_fields(const Fields& fields, const std::string& name, const TensorSink& sink);

// Where a load puts one object's tensors, and what completes it once they are there.
class Restoration {
 public:
  // Chooses the memory for a field that is a tensor, given the one that it has now.
  using Placer = std::function<Piece(const Stored& stored, const at::Tensor& live)>;

  explicit Restoration(const Offer& offer) : destination(offer.name, offer.kind) {}

  // Changes no field until `finish`, and leaves those alone that `stored` lacks.
  void restore(const Fields& fields, const Json& stored, const std::string& name,
               const Offer& offer, const Placer& place = nullptr);
  void then(std::function<void()> step) { steps_.push_back(std::move(step)); }
  void finish() const;

  Description destination;

 private:
  std::vector<std::function<void()>> steps_;
};

}  // namespace shardkeep::detail
