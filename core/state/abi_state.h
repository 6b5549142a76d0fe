// Descriptions of state on their way through the C ABI.
#pragma once

#include <string>
#include <vector>

#include "shardkeep/trainer.h"
#include "state/index.h"
#include "state/state.h"

struct sk_state {
  shardkeep::State objects;
};

namespace shardkeep {

// Throws on a description that breaks the rules of sk_object and sk_tensor.
Object object_from_abi(const sk_object* source);

// With no data. Borrows from its argument.
sk_tensor tensor_to_abi(const Tensor& tensor);

// Where an offer came from.
struct Origin {
  std::int64_t step = 0;
  int ranks = 1;
  int source_rank = 0;
  std::string id{};
};

// Offers a receiver what `index` has of the objects, and returns where it wants the tensors.
State ask_for_destinations(const sk_receiver& receiver, const Index& index,
                           const std::vector<ObjectInfo>& objects, const Origin& origin);

// Throws unless a receiver's tensor is on the host and fits the one on offer, which is null if
// there is none.
void check_destination(const TensorInfo* offered, const Tensor& destination);

}  // namespace shardkeep
