#include "sharding/sharded_parameter.h"

#include <malloc.h>
#include <torch/csrc/autograd/variable.h>

#include "shardkeep/libtorch/error.hpp"

namespace shardkeep::detail {
namespace {

constexpr std::size_t kLargeBytes = 1 << 18;

// As set_data(), which refuses a tensor on the meta device. Writes then count as those of `data`.
void give_data(const at::Tensor& tensor, const at::Tensor& data) {
  tensor.unsafeGetTensorImpl()->shallow_copy_from(data.getIntrusivePtr());
  tensor.unsafeGetTensorImpl()->set_version_counter(data.unsafeGetTensorImpl()->version_counter());
}

at::Tensor as_on_first_rank(const Piece& piece, const World& world) {
  const Group& group = world.group();
  if (!piece.shard) {
    at::Tensor whole = piece.local.to(world.device()).contiguous();
    broadcast_from_first(group, whole);
    return whole;
  }
  // An earlier call has sharded it. Bytes add up exactly, where all but one are zero.
  at::Tensor whole = piece.local.new_zeros(piece.shape());
  if (piece.shard->replica == 0) piece.cut(whole).copy_(piece.local);
  all_reduce_now(group, bytes_of(whole), c10d::ReduceOp::SUM);
  return whole;
}

}  // namespace

ShardedParameter::ShardedParameter(ShardedModel& owner, std::size_t index, std::string name,
                                   at::Tensor parameter, const Piece& before,
                                   const sk_placement& placement, Lender& lender)
    : owner(owner),
      index(index),
      name(std::move(name)),
      parameter(std::move(parameter)),
      is_trainable(this->parameter.requires_grad()),
      placement_(placement),
      lender_(lender),
      shape_(before.shape().vec()) {
  master.local = own_part(placement.masters);
  const bool differs = (placement.flags & SK_PLACEMENT_REPLICAS_DIFFER) != 0;
  if (!placement.is_whole || differs) {
    master.shard = {.shape = shape_,
                    .begin = placement.flat_begin,
                    .replica = placement.replica,
                    .replicas = std::max(placement.replicas, 1U),
                    .has_owners = (placement.flags & SK_PLACEMENT_KEEPS_SHAPE) != 0,
                    .replicas_differ = differs};
  }
  if (!before.local.is_meta()) {
    master.local.copy_(master.cut(as_on_first_rank(before, lender.world())));
  }
  give_data(this->parameter, master.local);
  this->parameter.mutable_grad().reset();
  // glibc keeps the pages of freed tensors, and does not reuse them for the next aligned one.
  if (master.local.nbytes() >= kLargeBytes) ::malloc_trim(0);

  whole = lender.shaped(placement.weights, shape_).variable_data();
  lender.guard(placement.weights, whole);
  if (!is_trainable) return;
  to_whole_ = torch::autograd::impl::gradient_edge(whole.requires_grad_());
}

// Another owner's weight keeps its number of dimensions, by which programs choose groups.
at::Tensor ShardedParameter::own_part(const sk_span& span) const {
  at::Tensor run = lender_.view(span);
  if ((placement_.flags & SK_PLACEMENT_KEEPS_SHAPE) == 0) return run;
  std::vector<std::int64_t> shape = shape_;
  if (span.count < placement_.weights.count) {
    shape.resize(std::max<std::size_t>(shape.size(), 1));
    shape[0] = 0;
  }
  return run.view(shape).variable_data();
}

void ShardedParameter::show_whole() {
  shown_version_ = whole._version();
  if (std::exchange(shows_whole_, true)) return;
  give_data(parameter, whole);
  if (whole.requires_grad()) torch::autograd::impl::set_gradient_edge(parameter, to_whole_);
}

void ShardedParameter::show_master() {
  if (!std::exchange(shows_whole_, false)) return;
  give_data(parameter, master.local);
  if (whole.requires_grad()) torch::autograd::impl::set_gradient_edge(parameter, {});
}

bool ShardedParameter::has_changed_copy() const {
  return whole._version() != shown_version_ &&
         (!placement_.is_whole || !whole.is_alias_of(master.local));
}

void ShardedParameter::follow_program() {
  const at::Tensor& own = master.local;
  // Copying new data in would destroy the old, which a program that swaps means to put back.
  if (parameter.const_data_ptr() != own.const_data_ptr() || parameter.dtype() != own.dtype()) {
    throw Error(name +
                " was cast or replaced after shard(); cast before that call, and give it new "
                "values with copy_()");
  }
  if (parameter.requires_grad() == whole.requires_grad()) return;
  if (!is_trainable) throw Error(name + " was frozen at shard(); freeze it only after that call");
  whole.set_requires_grad(parameter.requires_grad());
}

void ShardedParameter::set_gradient_aside() {
  at::Tensor& grad = parameter.mutable_grad();
  if (is_trainable && grad.defined() && lender_.has(placement_.master_gradients, grad))
    grad = grad.clone();
}

void ShardedParameter::take_gradient(bool adds) {
  at::Tensor grad = std::exchange(whole.mutable_grad(), {}).detach();
  for (const auto& hook : torch::autograd::impl::hooks(parameter)) grad = (*hook)({grad})[0];
  at::Tensor target = lender_.view(placement_.gradients).view(shape_);
  const double share = 1.0 / placement_.averaged_ranks;
  if (adds) {
    target.add_(grad, share);
  } else if (grad.dtype() == target.dtype() && !grad.is_sparse()) {
    at::mul_out(target, grad, share);
  } else {
    target.zero_().add_(grad, share);
  }
}

// Another owner's weight gets none, so that optimizers pass over it.
void ShardedParameter::publish_gradient() {
  if (master.is_elsewhere()) return;
  at::Tensor& grad = parameter.mutable_grad();
  const at::Tensor mean = own_part(placement_.master_gradients);
  grad = grad.defined() ? grad.add_(mean) : mean;
}

}  // namespace shardkeep::detail
