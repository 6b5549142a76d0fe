#include "sharding/sharded_model.h"

#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/engine.h>

#include <algorithm>
#include <mutex>
#include <unordered_map>

#include "calls.h"
#include "gate/gates.h"
#include "sharding/declared.h"

namespace shardkeep::detail {
namespace {

namespace autograd = torch::autograd;

// Optimizers and gradient clipping have only the tensors.
struct Placements {
  std::mutex mutex;
  std::unordered_map<const void*, std::weak_ptr<ShardedParameter>> by_tensor;
};

Placements& placements() {
  static auto* const all = new Placements;  // a static model may be destroyed after it
  return *all;
}

// Hooks hold the model weakly, since it holds their tensors.
struct Action {
  void operator()() const {
    if (const std::shared_ptr<ShardedModel> alive = model.lock()) run(*alive);
  }
  std::weak_ptr<ShardedModel> model;
  std::function<void(ShardedModel&)> run;
};

struct NodeHook : autograd::FunctionPreHook {
  explicit NodeHook(Action action) : action(std::move(action)) {}
  autograd::variable_list operator()(const autograd::variable_list& gradients) override {
    action();
    return gradients;
  }
  Action action;
};

struct GradientHook : autograd::PostAccumulateGradHook {
  explicit GradientHook(Action action) : action(std::move(action)) {}
  void operator()(const at::Tensor& /*weight*/) override { action(); }
  Action action;
};

}  // namespace

std::shared_ptr<ShardedParameter> find_sharded(const at::Tensor& parameter) {
  const std::lock_guard lock(placements().mutex);
  const auto found = placements().by_tensor.find(parameter.unsafeGetTensorImpl());
  return found == placements().by_tensor.end() ? nullptr : found->second.lock();
}

std::set<std::shared_ptr<ShardedModel>> owners_of(const std::vector<at::Tensor>& parameters) {
  std::set<std::shared_ptr<ShardedModel>> owners;
  for (const auto& [owner, indices] : by_owner(parameters)) owners.insert(owner);
  return owners;
}

std::map<std::shared_ptr<ShardedModel>, std::vector<std::uint64_t>> by_owner(
    const std::vector<at::Tensor>& parameters) {
  std::map<std::shared_ptr<ShardedModel>, std::vector<std::uint64_t>> found;
  for (const at::Tensor& parameter : parameters) {
    if (const auto sharded = find_sharded(parameter)) {
      found[sharded->owner.shared_from_this()].push_back(sharded->index);
    }
  }
  return found;
}

Piece piece_of(const at::Tensor& parameter) {
  const std::shared_ptr<ShardedParameter> sharded = find_sharded(parameter);
  return sharded ? sharded->master : Piece{parameter.variable_data(), declared_shard(parameter)};
}

void refuse_clone_of_slices(const torch::nn::Module& module) {
  for (const at::Tensor& parameter : module.parameters()) {
    if (!piece_of(parameter).shard) continue;
    throw Error("clone() of a sharded module would copy this rank's slices; use Keeper::gather");
  }
}

void UnitBase::enter(const Tensors& inputs) {
  if (model_) model_->before_forward(number_, inputs);
}

void UnitBase::leave(const Tensors& outputs) {
  if (model_) model_->after_forward(number_, outputs);
}

void ShardedModel::shard(sk_keeper* keeper, std::shared_ptr<World> world,
                         const std::shared_ptr<torch::nn::Module>& root,
                         const ShardOptions& options) {
  if (is_split(*root)) {
    throw Error(
        "shard() takes whole tensors, and this model has some that declare_shard() has made "
        "parts; shard only the modules without them");
  }
  Outline outline(*root);
  refuse_part_of_another(outline);
  for (const Outline::Parameter& one : outline.parameters) {
    if (!one.tensor.is_cuda() || one.tensor.device() == world->device()) continue;
    throw Error(c10::str(one.name, " is on ", one.tensor.device(), " but the keeper's World on ",
                         world->device(), "; make that with the same device"));
  }
  const auto self = std::make_shared<ShardedModel>(std::move(world));
  const sk_model model = outline.to_c(options);
  const sk_lender lender = self->lender_.table();
  sk_sharding* handle = nullptr;
  check(sk_keeper_shard(keeper, &model, &lender, &handle));
  self->handle_.reset(handle);
  self->root_ = root;
  for (const at::Tensor& buffer : root->buffers()) {
    check_storable("a buffer", buffer);
    buffer.set_data(buffer.to(self->lender_.world().device()));
  }
  self->place(outline);
  self->share_buffers();
}

void ShardedModel::refuse_part_of_another(const Outline& outline) {
  std::map<const ShardedModel*, std::size_t> taken;
  for (const Outline::Parameter& one : outline.parameters) {
    if (const auto earlier = find_sharded(one.tensor)) ++taken[&earlier->owner];
  }
  for (const auto& [earlier, count] : taken) {
    if (count == earlier->parameters_.size()) continue;
    throw Error(
        "this model has some of the weights of another that is sharded already; shard one module "
        "that holds them both, or the shared part on its own and not those around it");
  }
}

void ShardedModel::place(Outline& outline) {
  std::vector<Piece> before;
  std::vector<sk_placement> placed;
  for (const Outline::Parameter& one : outline.parameters) {
    before.push_back(piece_of(one.tensor));
    const std::shared_ptr<ShardedParameter> earlier = find_sharded(one.tensor);
    is_filled_ = is_filled_ && (earlier ? earlier->owner.is_filled_ : !one.tensor.is_meta());
    placed.push_back(*sk_sharding_placement(handle_.get(), placed.size()));
    is_whole_ = is_whole_ && placed.back().is_whole;
    replicas_differ_ |= (placed.back().flags & SK_PLACEMENT_REPLICAS_DIFFER) != 0;
  }
  lender_.hand_over_gradients(placed);
  // Parts that were sharded before now go, each with the last of its parameters.
  for (const Outline::Module& one : outline.modules) {
    if (one.unit) one.unit->model_.reset();
  }
  units_[0] = {};
  for (std::size_t i = 0; i < before.size(); ++i) {
    const sk_placement& placement = placed[i];
    const Outline::Parameter& given = outline.parameters[i];
    ShardedParameter& one = parameters_.emplace_back(
        *this, i, given.name, given.tensor, std::exchange(before[i], {}), placement, lender_);
    units_[is_whole_ ? 0 : placement.unit].push_back(&one);
    if (at::isReducedFloatingType(one.whole.scalar_type())) narrow_dtype_ = one.whole.scalar_type();
    if (one.is_trainable) watch_gradient(i);
    const std::lock_guard lock(placements().mutex);
    placements().by_tensor[one.parameter.unsafeGetTensorImpl()] =
        std::shared_ptr<ShardedParameter>(shared_from_this(), &one);
  }
  for (const auto& [number, members] : units_) {
    outline.modules[number].unit->model_ = shared_from_this();
    outline.modules[number].unit->number_ = number;
  }
}

ShardedModel::~ShardedModel() {
  const std::lock_guard lock(placements().mutex);
  for (const ShardedParameter& one : parameters_) {
    const auto found = placements().by_tensor.find(one.parameter.unsafeGetTensorImpl());
    if (found == placements().by_tensor.end() || !found->second.expired()) continue;
    placements().by_tensor.erase(found);
  }
}

void ShardedModel::watch_gradient(std::size_t index) {
  const ShardedParameter& one = parameters_[index];
  const auto take = [index](ShardedModel& self) { self.on_gradient(index); };
  const auto refuse = [index](ShardedModel& self) {
    throw Error(self.parameters_[index].name +
                " is used outside its unit's forward, where its gradient would not be averaged; "
                "call the Unit itself, and choose a module around that use as the unit");
  };
  using autograd::impl::set_post_acc_grad_hooks;
  set_post_acc_grad_hooks(one.whole,
                          std::make_unique<GradientHook>(Action{weak_from_this(), take}));
  set_post_acc_grad_hooks(one.parameter,
                          std::make_unique<GradientHook>(Action{weak_from_this(), refuse}));
}

sk_activity ShardedModel::activity(std::uint64_t unit) const {
  sk_activity now{sizeof now};
  check(sk_sharding_activity(handle_.get(), unit, &now));
  return now;
}

void ShardedModel::before_forward(std::uint64_t unit, const Tensors& inputs) {
  lender_.world().gates_->begin_forward();
  recover();
  if (const sk_activity now = activity(unit); now.forwards == 0 && now.in_backward == 0)
    begin_pass(inputs);
  const bool records = at::GradMode::is_enabled();
  const bool reports = records && !is_whole_ && watch_inputs(unit, inputs);
  check(sk_sharding_begin_forward(
      handle_.get(), unit,
      (records ? SK_FORWARD_RECORDS : 0) | (reports ? SK_FORWARD_INPUT_GRADIENTS : 0)));
  for (ShardedParameter* one : units_.at(unit)) one->show_whole();
}

void ShardedModel::begin_pass(const Tensors& inputs) {
  if (!is_filled_) {
    throw Error("the model was made on the meta device and has no weights yet; load some");
  }
  for (ShardedParameter& one : parameters_) one.follow_program();
  const std::shared_ptr<torch::nn::Module> root = root_.lock();
  if (at::GradMode::is_enabled() && root && root->is_training() && !replicas_differ_ &&
      !is_accumulating()) {
    share_buffers();
  }
  for (at::Tensor* input : inputs) {
    if (narrow_dtype_ && input->is_floating_point()) *input = input->to(*narrow_dtype_);
  }
}

// Autograd runs the newest node first, so any of the views' runs after all of the unit's own.
bool ShardedModel::watch_inputs(std::uint64_t unit, const Tensors& inputs) {
  std::map<const void*, std::pair<at::Tensor, at::Tensor>> views;
  const auto reported = std::make_shared<bool>(false);
  const auto note = [unit, reported, made_after = activity(unit).backwards](ShardedModel& self) {
    if (self.activity(unit).backwards != made_after || std::exchange(*reported, true)) return;
    check(sk_sharding_end_backward(self.handle_.get(), unit));
  };
  for (at::Tensor* input : inputs) {
    if (!input->requires_grad() || input->layout() != at::kStrided) continue;
    // Autograd keeps to that order only within each device.
    if (input->device() != lender_.world().device()) continue;
    auto& [given, view] = views[input->unsafeGetTensorImpl()];
    if (!view.defined()) {
      given = *input;
      view = given.view_as(given);
      view.grad_fn()->add_pre_hook(std::make_unique<NodeHook>(Action{weak_from_this(), note}));
    }
    *input = view;
  }
  return !views.empty();
}

void ShardedModel::after_forward(std::uint64_t unit, const Tensors& outputs) {
  // Last, since the end of a forward gathers the units that this rank has skipped.
  const auto end_forward = c10::make_scope_exit([&] { lender_.world().gates_->end_forward(); });
  const sk_activity now = activity(unit);
  if (now.of_unit == 0) return;  // before_forward has thrown
  const std::vector<ShardedParameter*>& placed = units_.at(unit);
  for (at::Tensor* output : outputs) {
    // Such as a slice of position embeddings, whose memory is about to be freed.
    const auto holds_it = [&](ShardedParameter* one) { return output->is_alias_of(one->whole); };
    if (output->has_storage() && std::any_of(placed.begin(), placed.end(), holds_it)) {
      *output = output->clone();
    }
    watch_output(unit, *output);
  }
  const auto changed =
      std::find_if(placed.begin(), placed.end(), std::mem_fn(&ShardedParameter::has_changed_copy));
  if (now.of_unit == 1 && now.in_backward == 0) {
    for (ShardedParameter* one : placed) one->show_master();
  }
  check(sk_sharding_end_forward(handle_.get(), unit));
  if (changed == placed.end() || outputs.empty()) return;
  throw Error("the forward has changed " + (*changed)->name +
              " in place, as Embedding's max_norm does, but it has only a copy; change the "
              "parameter between steps instead");
}

void ShardedModel::watch_output(std::uint64_t unit, const at::Tensor& output) {
  const Action begin{weak_from_this(),
                     [unit, made_after = activity(unit).backwards](ShardedModel& self) {
                       self.before_backward(unit, made_after);
                     }};
  if (output.grad_fn()) output.grad_fn()->add_pre_hook(std::make_unique<NodeHook>(begin));
  // A view that is changed in place gets a new node, which leads to that of its base.
  if (output.is_view() && output._base().grad_fn()) {
    output._base().grad_fn()->add_pre_hook(std::make_unique<NodeHook>(begin));
  }
}

void ShardedModel::before_backward(std::uint64_t unit, std::uint64_t made_after) {
  if (at::GradMode::is_enabled() && lender_.frees_weights()) {
    throw Error(
        "a backward with create_graph needs weights that stay; use ddp, or zero with stage 1 or 2");
  }
  const sk_activity now = activity(unit);
  if (now.in_backward == 0) {
    if (synchronizes) lender_.connect();
    autograd::Engine::get_default_engine().queue_callback(
        Action{weak_from_this(), &ShardedModel::finish_backward});
    for (ShardedParameter& one : parameters_) one.set_gradient_aside();
  }
  check(sk_sharding_begin_backward(
      handle_.get(), unit,
      SK_BACKWARD_IN_REVERSE | (synchronizes ? SK_BACKWARD_SYNCHRONIZES : 0) |
          (made_after != now.backwards ? SK_BACKWARD_OF_OLD_FORWARD : 0)));
  for (ShardedParameter* one : units_.at(unit)) one->show_whole();
}

void ShardedModel::on_gradient(std::size_t index) {
  if (!parameters_[index].whole.grad().defined()) return;
  std::uint32_t adds = 0;
  check(sk_sharding_begin_gradient(handle_.get(), index, &adds));
  parameters_[index].take_gradient(adds != 0);
  check(sk_sharding_end_gradient(handle_.get(), index));
}

void ShardedModel::finish_backward() {
  std::vector<std::uint8_t> used(parameters_.size());
  end_backward(used.data());
  for (std::size_t i = 0; i < used.size(); ++i) {
    if (used[i] != 0) parameters_[i].publish_gradient();
  }
}

void ShardedModel::end_backward(std::uint8_t* used) {
  for (ShardedParameter& one : parameters_) {
    one.show_master();
    one.whole.mutable_grad().reset();
  }
  check(sk_sharding_finish_backward(handle_.get(), used));
}

void ShardedModel::recover() {
  if (autograd::get_current_graph_task_id() == -1 && activity(0).in_backward != 0)
    end_backward(nullptr);
}

void ShardedModel::discard_gradient(const ShardedParameter& parameter) {
  check(sk_sharding_discard_gradient(handle_.get(), parameter.index));
}

void ShardedModel::begin_step() {
  recover();
  check(sk_sharding_begin_step(handle_.get()));
}

void ShardedModel::finish_step(const std::vector<std::uint64_t>& indices) {
  is_filled_ = true;
  check(sk_sharding_finish_step(handle_.get(), indices.data(), indices.size()));
}

void ShardedModel::note_new_masters() {
  is_filled_ = true;
  check(sk_sharding_end_step(handle_.get()));
}

// As DDP does.
void ShardedModel::share_buffers() const {
  std::vector<at::Tensor> buffers = root_.lock()->buffers();
  if (buffers.empty() || group()->getSize() == 1) return;
  std::vector<at::Tensor> parts;
  for (at::Tensor& buffer : buffers) {
    buffer = buffer.variable_data();
    parts.push_back(bytes_of(buffer.contiguous()));
  }
  const at::Tensor joined = at::cat(parts);
  broadcast_from_first(group(), joined);
  std::int64_t offset = 0;
  for (const at::Tensor& buffer : buffers) {
    const at::Tensor packed = buffer.contiguous();
    const at::Tensor bytes = bytes_of(packed);
    bytes.copy_(joined.narrow(0, std::exchange(offset, offset + bytes.numel()), bytes.numel()));
    buffer.copy_(packed);
  }
}

}  // namespace shardkeep::detail
