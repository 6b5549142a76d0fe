// Finding the ranks that hold the same part of a tensor, for trainers that cannot tell.
#pragma once

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "base/fields.h"
#include "state/state.h"

namespace shardkeep {

// Equal on the ranks that hold the same part of the same tensor, or the same local value.
using PartKeys = std::vector<std::uint64_t>;

// Of the parts that are held more than once.
struct Holders {
  std::vector<std::vector<int>> groups;  // a rank that holds a part twice is there twice
  std::vector<std::pair<std::uint64_t, std::size_t>> group_of_key;
  SHARDKEEP_FIELDS(groups, group_of_key)
};

Holders find_holders(const std::vector<PartKeys>& by_rank);

// One rank's terms of two sums over all ranks, each of which is 0 if the replicas are equal. So a
// save sends two numbers, and not a digest for each tensor.
struct Balance {
  std::uint64_t sharded = 0;
  std::uint64_t local = 0;
  SHARDKEEP_FIELDS(sharded, local)
};

struct PartDigest {
  std::uint64_t key = 0;
  std::string shown;
  std::uint64_t digest = 0;
  SHARDKEEP_FIELDS(key, shown, digest)
};

// Names a part whose holders differ, and those.
std::string explain_conflict(const std::vector<std::vector<PartDigest>>& by_rank);

bool has_replicas_to_find(const State& state);

// Those of one rank whose replicas are to be found. Borrows the state.
class Parts {
 public:
  explicit Parts(State& state);

  const PartKeys& keys() const { return keys_; }

  // Numbers each among its replicas.
  void place(const Holders& holders, int rank);
  // After that: reads those that have replicas.
  Balance weigh(bool in_full);
  // After that, of the sharded ones.
  std::vector<PartDigest> digests() const;
  // Last. A local part's first holder gives it for all. The others keep their own, if any differ.
  void share_out_locals(bool are_equal);

 private:
  struct Part {
    Tensor* tensor = nullptr;
    Value* value = nullptr;  // in its place
    std::uint32_t replica = 0;
    std::uint32_t replicas = 1;
    std::uint64_t digest = 0;

    std::uint32_t& spread() const { return tensor != nullptr ? tensor->spread : value->spread; }
  };

  State& state_;
  std::vector<Part> parts_;
  PartKeys keys_;
};

// What a job's last save found, which holds while every rank has the same parts.
struct KnownHolders {
  std::uint64_t request = 0;
  PartKeys keys;
  Holders holders;
};

}  // namespace shardkeep
