// Deciding whose view of each object a checkpoint has.
#pragma once

#include <string>
#include <vector>

#include "base/fields.h"
#include "base/rank_set.h"
#include "base/text.h"
#include "state/index.h"

namespace shardkeep {

// What one rank says of one of its objects.
struct Summary {
  ObjectInfo info;
  bool moved = false;  // a caller's moving state is no longer the mark's
  std::uint64_t replicated_digest = 0;
  std::uint64_t local_digest = 0;
  std::uint64_t local_digest_at_mark = 0;  // if it has moved
  bool left_out = false;
  bool frozen_changed = false;
  std::uint64_t trainable_shapes = 0;  // 0 if there is nothing to compare
  bool is_split = false;
  SHARDKEEP_FIELDS(info, moved, replicated_digest, local_digest, local_digest_at_mark, left_out,
                   frozen_changed, trainable_shapes, is_split)
};

struct Role {
  ObjectInfo info;
  int lead = 0;          // the lowest caller, whose view is saved
  RankSet writers;       // callers that agree with it, and share the replicated tensors
  RankSet own_replicas;  // callers that do not, and get their own back
  RankSet own_locals;    // ranks whose local state differs from the lead's
  SHARDKEEP_FIELDS(info, lead, writers, own_replicas, own_locals)
};

struct Roles {
  std::vector<Role> objects;
  Names warnings;  // why a resume might not be exact
  SHARDKEEP_FIELDS(objects, warnings)
};

// `summaries` has an entry for each rank. Throws if the ranks have different models under one name.
Roles assign_roles(const std::vector<std::vector<Summary>>& summaries,
                   const std::vector<int>& callers);

// One rank's share of an object: what it offers for the tensors of all ranks, and its own state.
struct Share {
  Object shared;
  Object own;
};
Share take_share(Object object, const Role& role, int rank);

// The name of the value in a rank's own state that holds an object's layout.
std::string layout_value_name(const std::string& object);

}  // namespace shardkeep
