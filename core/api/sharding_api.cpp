// shardkeep/sharding.h: checks arguments, and turns exceptions into errors.
#include "api/handles.h"
#include "base/given.h"
#include "shardkeep/sharding.h"
#include "state/abi_state.h"
#include "state/own_replicas.h"
#include "training/sharding.h"

using namespace shardkeep;

struct sk_sharding {
  std::unique_ptr<Sharding> value;
};

namespace {

template <typename Action>
sk_error* with_sharding(const sk_sharding* sharding, const Action& action) {
  return catch_errors([&] { action(*required(sharding, "sharding")->value); });
}

}  // namespace

sk_error* sk_keeper_shard(sk_keeper* keeper, const sk_model* model, const sk_lender* lender,
                          sk_sharding** sharding) {
  return catch_errors([&] {
    required(sharding, "sharding");
    *sharding = new sk_sharding{
        (*required(keeper, "keeper"))
            ->shard(read_given(required(model, "model")), read_given(required(lender, "lender")))};
  });
}

const char* sk_keeper_strategy(const sk_keeper* keeper) {
  const std::string& name = keeper->unchecked().config().strategy;
  return name == kAutoStrategy ? nullptr : name.c_str();
}

void sk_sharding_destroy(sk_sharding* sharding) { delete sharding; }

const char* sk_sharding_type(const sk_sharding* sharding) {
  return sharding->value->type().c_str();
}

const sk_placement* sk_sharding_placement(const sk_sharding* sharding, uint64_t parameter) {
  const std::vector<sk_placement>& placements = sharding->value->placements();
  return parameter < placements.size() ? &placements[parameter] : nullptr;
}

sk_error* sk_sharding_begin_forward(sk_sharding* sharding, uint64_t unit, uint32_t flags) {
  return with_sharding(sharding, [&](Sharding& self) { self.begin_forward(unit, flags); });
}

sk_error* sk_sharding_end_forward(sk_sharding* sharding, uint64_t unit) {
  return with_sharding(sharding, [&](Sharding& self) { self.end_forward(unit); });
}

sk_error* sk_sharding_begin_backward(sk_sharding* sharding, uint64_t unit, uint32_t flags) {
  return with_sharding(sharding, [&](Sharding& self) { self.begin_backward(unit, flags); });
}

sk_error* sk_sharding_begin_gradient(sk_sharding* sharding, uint64_t parameter, uint32_t* adds) {
  return with_sharding(sharding, [&](Sharding& self) {
    *required(adds, "adds") = self.begin_gradient(parameter) ? 1 : 0;
  });
}

sk_error* sk_sharding_end_gradient(sk_sharding* sharding, uint64_t parameter) {
  return with_sharding(sharding, [&](Sharding& self) { self.end_gradient(parameter); });
}

sk_error* sk_sharding_end_backward(sk_sharding* sharding, uint64_t unit) {
  return with_sharding(sharding, [&](Sharding& self) { self.end_backward(unit); });
}

sk_error* sk_sharding_finish_backward(sk_sharding* sharding, uint8_t* used) {
  return with_sharding(sharding, [&](Sharding& self) { self.finish_backward(used); });
}

sk_error* sk_sharding_discard_gradient(sk_sharding* sharding, uint64_t parameter) {
  return with_sharding(sharding, [&](Sharding& self) { self.discard_gradient(parameter); });
}

uint32_t sk_sharding_is_accumulating(const sk_sharding* sharding) {
  return sharding->value->is_accumulating() ? 1 : 0;
}

sk_error* sk_sharding_activity(sk_sharding* sharding, uint64_t unit, sk_activity* activity) {
  return with_sharding(sharding, [&](Sharding& self) {
    check_size(*required(activity, "activity"));
    *activity = self.activity(unit);
  });
}

sk_error* sk_sharding_begin_step(sk_sharding* sharding) {
  return with_sharding(sharding, [](Sharding& self) { self.begin_step(); });
}

sk_error* sk_sharding_end_step(sk_sharding* sharding) {
  return with_sharding(sharding, [](Sharding& self) { self.end_step(); });
}

sk_error* sk_sharding_finish_step(sk_sharding* sharding, const uint64_t* parameters,
                                  uint64_t count) {
  return with_sharding(sharding, [&](Sharding& self) { self.finish_step(parameters, count); });
}

sk_error* sk_sharding_expect_steps(sk_sharding* sharding, const uint64_t* parameters,
                                   uint64_t count) {
  return with_sharding(sharding, [&](Sharding& self) { self.expect_steps(parameters, count); });
}

uint32_t sk_sharding_has_state(const sk_sharding* sharding) {
  return sharding->value->has_state() ? 1 : 0;
}

sk_error* sk_sharding_describe_state(const sk_sharding* sharding, const char* name, uint32_t parts,
                                     sk_state* state) {
  return with_sharding(sharding, [&](const Sharding& self) {
    if (model_of_strategy_state(required(name, "name")).empty()) {
      throw Error(SK_ERROR_CALL, "a strategy's state is named as in '@strategy:model', not '{}'",
                  name);
    }
    required(state, "state")->objects.push_back(self.state().describe(name, parts));
  });
}

sk_error* sk_sharding_prepare_state(sk_sharding* sharding, const sk_object* offered,
                                    sk_state* destinations) {
  return with_sharding(sharding, [&](Sharding& self) {
    required(destinations, "destinations")
        ->objects.push_back(self.state().prepare_load(read_given(required(offered, "offered"))));
  });
}

sk_error* sk_sharding_restore_state(sk_sharding* sharding) {
  return with_sharding(sharding,
                       [](Sharding& self) { self.restore_state(self.state().offered_steps()); });
}
