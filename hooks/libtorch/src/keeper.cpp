#include "shardkeep/libtorch/keeper.hpp"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <torch/optim/lbfgs.h>

#include "calls.h"
#include "gate/gates.h"
#include "sharding/declared.h"
#include "sharding/sharded_model.h"
#include "shardkeep/abi.hpp"
#include "tracked/tracked_optimizer.h"
#include "trainer.h"

namespace shardkeep {

using detail::check;

namespace {

constexpr const char* kRandom = "@random";

const char* or_null(const std::string& text) { return text.empty() ? nullptr : text.c_str(); }

std::vector<const char*> c_strings(const std::vector<std::string>& texts) {
  std::vector<const char*> pointers;
  pointers.reserve(texts.size() + 1);  // never null, which would mean all
  for (const std::string& text : texts) pointers.push_back(text.c_str());
  return pointers;
}

struct Selection {
  Selection(const std::string& name, const std::vector<std::string>& keys)
      : patterns(c_strings(keys)) {
    table.object = name.c_str();
    table.patterns = patterns.data();
    table.pattern_count = static_cast<std::uint32_t>(patterns.size());
  }
  std::vector<const char*> patterns;
  sk_selection table = make_sized<sk_selection>();
};

// New tensors for all that is on offer. Tied names get the same tensor.
detail::Restoration allocate_whole(const detail::Offer& offer, TensorMap& tensors) {
  detail::Restoration restoration(offer);
  for (const auto& [name, stored] : offer.tensors) {
    restoration.destination.add(name, {tensors[name] = stored.allocate(), std::nullopt}, 0);
  }
  for (const auto& [alias, target] : offer.aliases) tensors[alias] = tensors.at(target);
  return restoration;
}

// Empty if it is not tracked.
std::string name_of(const detail::Objects& objects, const torch::optim::Optimizer& optimizer) {
  for (const auto& [name, object] : objects) {
    const auto* tracked = dynamic_cast<const detail::TrackedOptimizer*>(object.get());
    if (tracked != nullptr && tracked->optimizer.get() == &optimizer) return name;
  }
  return "";
}

struct SchedulerAccess : torch::optim::LRScheduler {
  static constexpr auto kStepCount = &SchedulerAccess::step_count_;
};

}  // namespace

std::filesystem::path Saving::path() const { return sk_saving_path(handle_.get()); }

bool Saving::done() const { return sk_saving_done(handle_.get()) != 0; }

std::filesystem::path Saving::wait() const {
  check(sk_saving_wait(handle_.get()));
  return path();
}

void Saving::wait_locally() const { check(sk_saving_wait_locally(handle_.get())); }

std::optional<sk_save_report> Saving::report() const {
  auto report = make_sized<sk_save_report>();
  return sk_saving_report(handle_.get(), &report) != 0 ? std::optional(report) : std::nullopt;
}

Keeper::Keeper(const Config& config, std::shared_ptr<World> world)
    : world_(std::move(world)), trainer_(std::make_unique<detail::Trainer>(world_)) {
  const sk_config source{sizeof(sk_config), 0, or_null(config.path.native()), or_null(config.json)};
  const sk_trainer table = trainer_->table();
  check(sk_keeper_create(&source, &table, &handle_));
  shared_handle_.reset(handle_, sk_keeper_destroy);
  world_->gates_->add_keeper(shared_handle_);
}

Keeper::~Keeper() {
  const bool failed = std::uncaught_exceptions() > exceptions_;
  try {
    check(sk_keeper_close(handle_, failed ? "it threw an exception" : nullptr));
  } catch (const Error& error) {
    detail::warn(error.what());
  }
}

void Keeper::close() {
  check(sk_keeper_close(handle_, nullptr));
  trainer_->set_objects({});
}

void Keeper::shard_module(const std::shared_ptr<torch::nn::Module>& root,
                          const ShardOptions& options) {
  detail::ShardedModel::shard(handle_, world_, root, options);
  // It may be tracked already.
  if (!detail::find_strategy_states(trainer_->objects()).empty())
    track_all(trainer_->objects(), {});
}

void Keeper::track(const std::string& name, const detail::ModulePointer& model) {
  add(name, std::make_shared<detail::TrackedModel>(model));
}

void Keeper::track(const std::string& name, std::shared_ptr<torch::optim::Optimizer> optimizer,
                   std::optional<OptimizerFormat> format) {
  if (!format) format = detail::stock_format(name, *optimizer);
  add(name, std::make_shared<detail::TrackedOptimizer>(std::move(optimizer), *std::move(format)));
}

void Keeper::track(const std::string& name, torch::optim::LRScheduler& scheduler) {
  add(name, std::make_shared<detail::TrackedScheduler>(scheduler.*SchedulerAccess::kStepCount));
}

void Keeper::track(const std::string& name, Fields fields) {
  add(name, std::make_shared<detail::TrackedFields>(std::move(fields)));
}

void Keeper::track_per_rank(const std::string& name, Fields fields) {
  add(name, std::make_shared<detail::TrackedPerRank>(std::move(fields)));
}

void Keeper::track(const std::string& name, at::Generator generator) {
  add(name, std::make_shared<detail::TrackedGenerators>(
                detail::Generators{{"generator", std::move(generator)}}, world_->rank()));
}

void Keeper::add(const std::string& name, std::shared_ptr<detail::Tracked> object) {
  if (name.empty() || name.starts_with('@') || name.find('/') != std::string::npos) {
    throw Error("'" + name + "' cannot name a tracked object: use no '/' and no leading '@'");
  }
  detail::Objects objects = trainer_->objects();
  objects[name] = std::move(object);
  detail::Generators generators{{"torch", at::detail::getDefaultCPUGenerator()}};
  if (world_->device().is_cuda()) {
    generators["cuda"] = at::globalContext().defaultGenerator(world_->device());
  }
  objects.try_emplace(kRandom,
                      std::make_shared<detail::TrackedGenerators>(generators, world_->rank()));
  track_all(std::move(objects), {name, kRandom});
}

void Keeper::track_all(detail::Objects objects, std::vector<std::string> added) {
  for (const auto& [name, state] : detail::find_strategy_states(objects)) {
    objects[name] = state;
    added.push_back(name);
  }
  const detail::Objects before = trainer_->objects();
  trainer_->set_objects(objects);
  sk_error* error = sk_keeper_track(handle_, c_strings(added).data(), added.size());
  if (error != nullptr) trainer_->set_objects(before);
  check(error);
  for (const auto& [name, object] : objects) {
    const auto* tracked = dynamic_cast<const detail::TrackedOptimizer*>(object.get());
    if (tracked == nullptr) continue;
    for (const auto& [owner, indices] :
         detail::by_owner(detail::parameters_of(*tracked->optimizer))) {
      check(sk_sharding_expect_steps(owner->handle(), indices.data(), indices.size()));
    }
  }
}

at::Tensor Keeper::step(torch::optim::Optimizer& optimizer,
                        const std::function<at::Tensor()>& closure) {
  const auto owners = detail::by_owner(detail::parameters_of(optimizer));
  for (const auto& [owner, indices] : owners) owner->begin_step();
  const std::string name = name_of(trainer_->objects(), optimizer);
  // Until its closure has run, a peer waits for the caller's gradients with nothing changed.
  bool has_begun = !closure;
  check(sk_keeper_fence(handle_, has_begun ? or_null(name) : nullptr));
  const std::function<at::Tensor()> fenced = [&] {
    at::Tensor loss = closure();
    // Or each rank's line search would go its own way.
    if (!owners.empty() && dynamic_cast<torch::optim::LBFGS*>(&optimizer) != nullptr) {
      loss = loss.detach() / world_->ranks();
      detail::all_reduce_now(world_->group(), loss, c10d::ReduceOp::SUM);
    }
    if (!std::exchange(has_begun, true)) check(sk_keeper_fence(handle_, or_null(name)));
    return loss;
  };
  at::Tensor loss = optimizer.step(closure ? fenced : nullptr);
  if (!has_begun) check(sk_keeper_fence(handle_, or_null(name)));
  for (const auto& [owner, indices] : owners) owner->finish_step(indices);
  end_step(name);
  return loss;
}

void Keeper::skip_step(torch::optim::Optimizer& optimizer) {
  const std::string name = name_of(trainer_->objects(), optimizer);
  check(sk_keeper_fence(handle_, or_null(name)));
  end_step(name);
}

void Keeper::end_step(const std::string& optimizer) {
  world_->gates_->note_trainer();
  // For all optimizers: a GAN's generator step leaves gradients in the discriminator.
  for (const auto& [name, object] : trainer_->objects()) {
    auto* tracked = dynamic_cast<detail::TrackedOptimizer*>(object.get());
    if (tracked != nullptr) tracked->note_used_gradients();
  }
  if (!optimizer.empty()) check(sk_keeper_end_step(handle_, optimizer.c_str()));
}

void Keeper::mark() { check(sk_keeper_mark(handle_)); }

void Keeper::set_metric(const std::string& name, double value) {
  check(sk_keeper_set_metric(handle_, name.c_str(), value));
}

void Keeper::note_stream() { check(sk_keeper_note_stream(handle_)); }

std::int64_t Keeper::step() const {
  std::int64_t step = 0;
  check(sk_keeper_step(handle_, &step));
  return step;
}

Saving Keeper::save(const std::filesystem::path& path) {
  sk_saving* saving = nullptr;
  check(sk_keeper_save(handle_, or_null(path.native()), &saving));
  return Saving(saving);
}

std::int64_t Keeper::load(const std::filesystem::path& path,
                          const std::optional<std::vector<std::string>>& only) {
  const detail::Objects objects = trainer_->objects();
  detail::Receiver receiver([&](const detail::Offer& offer) {
    return objects.at(offer.name)->prepare_load(offer, objects);
  });
  const std::vector<const char*> names = only ? c_strings(*only) : std::vector<const char*>();
  check(sk_keeper_load(handle_, or_null(path.native()), only ? names.data() : nullptr, names.size(),
                       receiver.table()));
  return step();
}

TensorMap Keeper::state_dict(const std::string& name, const std::vector<std::string>& keys) {
  TensorMap tensors;
  detail::Receiver receiver([&](const auto& offer) { return allocate_whole(offer, tensors); });
  const Selection selection(name, keys);
  check(sk_keeper_gather(handle_, &selection.table, receiver.table()));
  TensorMap by_key;
  for (const auto& [full, tensor] : tensors) by_key[full.substr(name.size() + 1)] = tensor;
  return by_key;
}

void Keeper::gather(const std::string& name, const detail::ModulePointer& copy) {
  if (!detail::owners_of(copy->parameters()).empty() || detail::is_split(*copy)) {
    throw Error("gather() fills a private copy of '" + name + "', and not a sharded model");
  }
  const TensorMap whole = state_dict(name);
  for (const auto& tensors : {copy->named_parameters(), copy->named_buffers()}) {
    for (const auto& [key, tensor] : tensors.pairs()) {
      const auto found = whole.find(key);
      if (found == whole.end() || found->second.sizes() != tensor.sizes()) {
        throw Error(c10::str("'", name, "' has no ", key, " of the copy's shape ", tensor.sizes()));
      }
      tensor.variable_data().copy_(found->second);
    }
  }
}

void Keeper::export_model(const std::string& name, const std::filesystem::path& directory,
                          const std::vector<std::string>& keys) {
  const Selection selection(name, keys);
  check(sk_keeper_export(handle_, &selection.table, directory.c_str(), nullptr));
}

TensorMap read(const std::filesystem::path& path) {
  TensorMap tensors;
  detail::Receiver receiver([&](const auto& offer) { return allocate_whole(offer, tensors); },
                            [&] { tensors.clear(); });
  check(sk_read(path.c_str(), -1, receiver.table()));
  return tensors;
}

}  // namespace shardkeep
