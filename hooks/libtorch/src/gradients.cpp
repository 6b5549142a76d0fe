#include "shardkeep/libtorch/gradients.hpp"

#include <algorithm>
#include <cmath>

#include "sharding/sharded_model.h"
#include "tracked/tracked_optimizer.h"

namespace shardkeep {
namespace {

// Null if all ranks have the same gradients.
Group group_that_shards(const std::vector<at::Tensor>& parameters) {
  for (const at::Tensor& parameter : parameters) {
    const auto placed = detail::find_sharded(parameter);
    if (placed && placed->master.shard) return placed->owner.group();
  }
  return nullptr;
}

// None if this rank has all of its replica's.
std::optional<detail::Shard> slice_of(const at::Tensor& parameter) {
  const auto placed = detail::find_sharded(parameter);
  return placed && placed->owner.is_whole() ? std::nullopt : detail::piece_of(parameter).shard;
}

at::Tensor zero_beside(const std::vector<at::Tensor>& parameters, at::ScalarType dtype) {
  return at::zeros({1},
                   at::dtype(dtype).device(parameters.empty() ? at::kCPU : parameters[0].device()));
}

at::Tensor values_of(const at::Tensor& grad) {
  return grad.is_sparse() ? grad.coalesce()._values() : grad;
}

}  // namespace

NoSync::NoSync(const torch::nn::Module& model, bool enabled) {
  if (!enabled) return;
  for (const auto& owner : detail::owners_of(model.parameters())) {
    before_[owner] = std::exchange(owner->synchronizes, false);
  }
}

NoSync::~NoSync() {
  for (const auto& [owner, synchronizes] : before_) owner->synchronizes = synchronizes;
}

void zero_grad(torch::nn::Module& model) {
  model.zero_grad();
  for (const at::Tensor& parameter : model.parameters()) {
    if (const auto placed = detail::find_sharded(parameter))
      placed->owner.discard_gradient(*placed);
  }
}

double clip_grad_norm(const std::vector<at::Tensor>& parameters, double max_norm,
                      double norm_type) {
  const bool is_max = std::isinf(norm_type);
  const auto join = [&](at::Tensor& total, const at::Tensor& part) {
    total.copy_(is_max ? total.maximum(part) : total + part);
  };
  // Replicas that train apart each have a norm of their own.
  detail::Shard apart;
  bool has_slices = false;
  for (const at::Tensor& parameter : parameters) {
    const std::optional<detail::Shard> shard = slice_of(parameter);
    if (shard && shard->replicas_differ) apart = *shard;
    has_slices = has_slices || (shard && detail::find_sharded(parameter));
  }
  const at::Tensor by_replica = zero_beside(parameters, at::kDouble).repeat(apart.replicas);
  at::Tensor of_slices = by_replica.narrow(0, apart.replica, 1);
  at::Tensor of_wholes = zero_beside(parameters, at::kDouble);
  std::map<const void*, at::Tensor> grads;
  for (const at::Tensor& parameter : parameters) {
    const at::Tensor& grad = parameter.grad();
    if (!grad.defined() || grad.numel() == 0) continue;
    if (!grads.emplace(parameter.unsafeGetTensorImpl(), grad).second) continue;
    const std::optional<detail::Shard> shard = slice_of(parameter);
    const double copies = shard && !shard->replicas_differ ? shard->replicas : 1;
    const at::Tensor norm = at::linalg_vector_norm(values_of(grad), norm_type).to(at::kDouble);
    join(shard ? of_slices : of_wholes, is_max ? norm : norm.pow(norm_type) / copies);
  }
  if (has_slices) {
    detail::all_reduce_now(group_that_shards(parameters), by_replica,
                           is_max ? c10d::ReduceOp::MAX : c10d::ReduceOp::SUM);
  }
  join(of_wholes, of_slices);
  const double total = std::pow(of_wholes.item<double>(), is_max ? 1 : 1 / norm_type);
  const double factor = max_norm / (total + 1e-6);
  if (factor >= 1) return total;
  for (const auto& [parameter, grad] : grads) grad.mul_(factor);
  return total;
}

void LossScaler::unscale(torch::optim::Optimizer& optimizer) {
  if (overflowed_.contains(&optimizer)) return;
  const std::vector<at::Tensor> parameters = detail::parameters_of(optimizer);
  const at::Tensor found = zero_beside(parameters, at::kByte);
  for (const at::Tensor& parameter : parameters) {
    const at::Tensor& grad = parameter.grad();
    if (grad.defined())
      found.logical_or_(values_of(grad.div_(scale_)).isfinite().all().logical_not());
  }
  if (const Group group = group_that_shards(parameters)) {
    detail::all_reduce_now(group, found, c10d::ReduceOp::MAX);
  }
  overflowed_[&optimizer] = found.item<bool>();
}

bool LossScaler::step(Keeper& keeper, torch::optim::Optimizer& optimizer) {
  unscale(optimizer);
  const bool skips = overflowed_.at(&optimizer);
  skips ? keeper.skip_step(optimizer) : void(keeper.step(optimizer));
  return !skips;
}

void LossScaler::update() {
  const auto has_overflowed = [](const auto& entry) { return entry.second; };
  if (std::any_of(overflowed_.begin(), overflowed_.end(), has_overflowed)) {
    scale_ *= backoff_factor_;
    good_steps_ = 0;
  } else if (++good_steps_ >= growth_interval_) {
    if (std::isfinite(static_cast<float>(scale_ * growth_factor_))) scale_ *= growth_factor_;
    good_steps_ = 0;
  }
  overflowed_.clear();
}

Fields LossScaler::fields() {
  return {{"scale", &scale_},
          {"growth_factor", &growth_factor_},
          {"backoff_factor", &backoff_factor_},
          {"growth_interval", &growth_interval_},
          {"_growth_tracker", &good_steps_}};
}

}  // namespace shardkeep
