// A hook may leave an order in the place of a model's file of weights. All ranks then write that
// file from their pieces, and it is the only copy of them. shardkeep/trainer.h has an order's text.
#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "format/manifest.h"
#include "ops/plans/roles.h"

namespace shardkeep {

// What all ranks learn.
struct JointPlan {
  Path draft;
  std::vector<JointFile> files;    // with every range that they have
  std::set<std::string> complete;  // the tensors that are then in no data file
  SHARDKEEP_FIELDS(draft, files, complete)
};

// On rank 0, which has called, and whose `state` so has every tensor's name.
class Orders {
 public:
  // Takes them out of the draft. Their models lose any role of leaving frozen weights out.
  Orders(Files& files, const Path& draft, const State& state, Roles& roles);

  const JointPlan& plan() const { return plan_; }
  const std::string& header_of(const JointFile& file) const { return headers_.at(file.path); }
  // With only those ranges that cover the complete tensors once.
  const std::vector<JointFile>& for_manifest() const { return stored_; }
  void write_indexes(Files& files) const;

 private:
  void take(const Path& path, const Json& order, const State& state, Roles& roles);
  void choose_stored();

  JointPlan plan_;
  std::vector<JointFile> stored_;
  std::map<std::string, std::string> headers_;  // by path, as are the next
  std::map<std::string, std::string> indexes_;
  std::map<std::string, std::int64_t> elements_;  // by tensor
};

}  // namespace shardkeep
