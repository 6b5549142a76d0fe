// Accumulating, clipping and scaling the gradients of sharded models, or of any other.
#pragma once

#include <torch/nn/module.h>
#include <torch/optim/optimizer.h>

#include <cstdint>
#include <map>
#include <memory>
#include <vector>

#include "shardkeep/libtorch/keeper.hpp"

namespace shardkeep {

// While it lives, and if it is enabled, a backward adds to this rank's gradients and sends none.
class NoSync {
 public:
  explicit NoSync(const torch::nn::Module& model, bool enabled = true);
  ~NoSync();
  NoSync(const NoSync&) = delete;
  NoSync& operator=(const NoSync&) = delete;

 private:
  std::map<std::shared_ptr<detail::ShardedModel>, bool> before_;
};

// Like Module::zero_grad, but it also drops what was added up under NoSync, which is in no grad().
void zero_grad(torch::nn::Module& model);

// All ranks. Like torch::nn::utils::clip_grad_norm_, which would see only this rank's slices.
double clip_grad_norm(const std::vector<at::Tensor>& parameters, double max_norm,
                      double norm_type = 2);

// A loss scale for fp16, with the rule and the saved state of Python's torch.amp.GradScaler. An
// overflow on one rank skips the step on all.
class LossScaler {
 public:
  explicit LossScaler(double scale = 65536, std::int64_t growth_interval = 2000)
      : scale_(scale), growth_interval_(growth_interval) {}

  double scale() const { return scale_; }
  at::Tensor scale(const at::Tensor& loss) const { return loss * scale_; }

  // All ranks. Only needed to look at the gradients or clip them before the step.
  void unscale(torch::optim::Optimizer& optimizer);
  // All ranks, in place of keeper.step(optimizer). Returns false if it skipped the step.
  bool step(Keeper& keeper, torch::optim::Optimizer& optimizer);
  // Once all optimizers have had their step.
  void update();

  // For Keeper::track.
  Fields fields();

 private:
  double scale_;
  double growth_factor_ = 2;
  double backoff_factor_ = 0.5;
  std::int64_t growth_interval_;
  std::int64_t good_steps_ = 0;
  std::map<const torch::optim::Optimizer*, bool> overflowed_;  // since the last update
};

}  // namespace shardkeep
