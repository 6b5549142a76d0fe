#include "trainer.h"

#include <c10/core/impl/VirtualGuardImpl.h>

#include <deque>
#include <span>

#include "calls.h"
#include "gate/gated_group.h"
#include "shardkeep/abi.hpp"

namespace shardkeep::detail {

sk_trainer Trainer::table() {
  auto trainer = make_sized<sk_trainer>();
  trainer.rank = static_cast<std::uint32_t>(world_->rank());
  trainer.ranks = static_cast<std::uint32_t>(world_->ranks());
  trainer.context = this;
  trainer.all_gather = callback<Trainer, &Trainer::all_gather>;
  trainer.keep = callback<Trainer, &Trainer::keep>;
  trainer.describe = callback<Trainer, &Trainer::describe>;
  trainer.current_stream = callback<Trainer, &Trainer::current_stream>;
  trainer.release = [](void* self, std::uint64_t token) {
    static_cast<Trainer*>(self)->release(token);
  };
  trainer.collective_timeout = timeout_of(world_->group());
  trainer.flags = SK_TRAINER_GATED | SK_TRAINER_STEPPED;
  return trainer;
}

Objects Trainer::objects() const {
  const std::lock_guard lock(mutex_);
  return objects_;
}

void Trainer::set_objects(Objects objects) {
  const std::lock_guard lock(mutex_);
  objects_.swap(objects);
}

void Trainer::all_gather(const void* mine, std::uint64_t bytes, void* all) {
  const auto size = static_cast<std::int64_t>(bytes);
  std::vector<at::Tensor> given{
      at::from_blob(const_cast<void*>(mine), {size}, at::kByte).to(world_->device())};
  const at::Tensor joined = given[0].new_empty({world_->ranks(), size});
  std::vector gathered(1, joined.unbind());
  world_->group()->allgather(gathered, given)->wait();
  at::from_blob(all, joined.sizes(), at::kByte).copy_(joined);
}

void Trainer::keep(std::uint64_t* token) {
  const auto kept = std::make_shared<Kept>(Kept{objects(), {}});
  for (const auto& [name, object] : kept->objects) kept->copies[name] = object->keep(name);
  *token = hold(kept);
}

void Trainer::describe(const sk_query* query, sk_state* state, std::uint64_t* token) {
  auto kept = std::make_shared<Kept>(Kept{objects(), {}});
  if (query->kept != 0) {
    const std::lock_guard lock(mutex_);
    kept = std::static_pointer_cast<Kept>(held_.at(query->kept));
  }
  const auto descriptions = std::make_shared<std::deque<Description>>();
  for (const std::string name : std::span(query->objects, query->object_count)) {
    static const std::any kNothing;
    const std::any& copy = query->kept != 0 ? kept->copies.at(name) : kNothing;
    const Query one{name, query->parts, copy, kept->objects};
    descriptions->emplace_back(kept->objects.at(name)->describe(one)).send(state);
  }
  *token = hold(descriptions);
}

void Trainer::current_stream(std::uint32_t device, void** stream) {
  const at::Device gpu(at::kCUDA, static_cast<at::DeviceIndex>(device - 1));
  *stream = c10::impl::VirtualGuardImpl(at::kCUDA).getStream(gpu).native_handle();
}

std::uint64_t Trainer::hold(std::shared_ptr<void> thing) {
  const std::lock_guard lock(mutex_);
  held_[++tokens_] = std::move(thing);
  return tokens_;
}

void Trainer::release(std::uint64_t token) {
  const std::lock_guard lock(mutex_);
  held_.erase(token);
}

Receiver::Receiver(std::function<Restoration(const Offer&)> prepare, std::function<void()> forget)
    : prepare_(std::move(prepare)), forget_(std::move(forget)), table_(make_sized<sk_receiver>()) {
  table_.context = this;
  table_.prepare = callback<Receiver, &Receiver::prepare>;
  table_.finish = callback<Receiver, &Receiver::finish>;
  table_.begin_again = callback<Receiver, &Receiver::begin_again>;
}

void Receiver::begin_again() {
  restorations_.clear();
  forget_();
}

void Receiver::prepare(const sk_contents* contents, sk_state* destinations) {
  // Tensors that are made in inference mode could not be trained on.
  const c10::InferenceMode ordinary(false);
  for (const sk_object& object : read_sized_array(contents->objects, contents->object_count)) {
    const Offer offer(object, contents->source_rank);
    restorations_.emplace(offer.name, prepare_(offer)).first->second.destination.send(destinations);
  }
}

// Every sharded model is told of its new masters, whatever the strategy asks for.
void Receiver::finish(const char* object, std::uint32_t /*repairs*/) {
  const c10::InferenceMode ordinary(false);
  restorations_.at(object).finish();
}

}  // namespace shardkeep::detail
