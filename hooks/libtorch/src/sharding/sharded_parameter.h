#pragma once

#include <torch/csrc/autograd/edge.h>

#include <string>

#include "sharding/lender.h"
#include "shardkeep/sharding.h"
#include "state/piece.h"

namespace shardkeep::detail {

class ShardedModel;

// The program's parameter becomes the master, so modules and optimizers that have it keep working.
// While its unit runs, it has the data of the whole weight and passes its gradient on to that.
class ShardedParameter {
 public:
  // `before` is what the parameter holds now. All ranks, which get the values of rank 0.
  ShardedParameter(ShardedModel& owner, std::size_t index, std::string name, at::Tensor parameter,
                   const Piece& before, const sk_placement& placement, Lender& lender);

  void show_whole();
  void show_master();
  // Since the whole weight was shown.
  bool has_changed_copy() const;
  // Takes in what the program has done to its parameter since the last forward.
  void follow_program();

  // One that the program has not cleared lies where this backward will write.
  void set_gradient_aside();
  void take_gradient(bool adds);
  void publish_gradient();

  ShardedModel& owner;
  const std::size_t index;  // among the owner's
  const std::string name;
  const at::Tensor parameter;
  const bool is_trainable;
  // Other threads read these two, since the parameter itself keeps changing.
  Piece master;
  at::Tensor whole;

 private:
  at::Tensor own_part(const sk_span& span) const;

  const sk_placement placement_;
  Lender& lender_;
  const std::vector<std::int64_t> shape_;
  torch::autograd::Edge to_whole_;
  bool shows_whole_ = false;
  std::int64_t shown_version_ = 0;
};

}  // namespace shardkeep::detail
