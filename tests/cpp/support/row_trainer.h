#pragma once

#include <cstring>
#include <semaphore>

#include "keeper/keeper.h"
#include "shardkeep/abi.hpp"
#include "state/abi_state.h"
#include "support/support.h"

namespace shardkeep {

// Holds one row of a tensor, in which step k leaves k plus the position.
class RowTrainer {
 public:
  struct Holding {
    std::string key = "w";
    std::int64_t rows = 1;
    std::int64_t row = 0;
    std::uint32_t replica = 0;
    std::uint32_t replicas = 1;
    std::int64_t first = 0;  // its first element, before any step
  };

  // By default all ranks hold one tensor, in the order of their numbers.
  RowTrainer(ThreadGroup& group, int rank, const std::shared_ptr<Store>& store,
             const Config& config, std::int64_t width,
             const std::optional<Holding>& holding = std::nullopt)
      : group_(group),
        rank_(rank),
        holding_(
            holding.value_or(Holding{.rows = group.ranks(), .row = rank, .first = rank * width})),
        row(width),
        keeper(
            store, [&] { return config; }, table()) {
    keeper.track({"model", "optimizer"});
  }

  void step() {
    group_.barrier();
    keeper.fence("optimizer");
    row = expected(keeper.step() + 1);
    keeper.end_step("optimizer");
    keeper.mark();
  }

  void load() { keeper.load(std::nullopt, std::nullopt, {sizeof(sk_receiver), 0, this, prepare}); }

  std::vector<std::int64_t> expected(std::int64_t step) const {
    return counting(step + holding_.first, std::ssize(row));
  }

 private:
  static sk_error* prepare(void* self, const sk_contents* contents, sk_state* state) {
    for (const sk_object& offered : read_sized_array(contents->objects, contents->object_count)) {
      state->objects.push_back(static_cast<RowTrainer*>(self)->object(offered.name, true));
    }
    return nullptr;
  }

  Object object(const std::string& name, bool with_tensor) {
    if (name != "model") return {name, SK_KIND_OPTIMIZER, 0, "dtensor"};
    Object model{name, SK_KIND_MODEL, SK_OBJECT_SHARDED, "dtensor"};
    const std::int64_t width = std::ssize(row);
    if (!with_tensor) return model;
    model.tensors.push_back({.info = make_tensor_info("model/" + holding_.key, "I64",
                                                      {holding_.rows, width}, SK_ERROR_CALL),
                             .spread = SK_SPREAD_SHARDED,
                             .replica = holding_.replica,
                             .replicas = holding_.replicas,
                             .views = {view_of(row, {{holding_.row, 0}, {1, width}})}});
    return model;
  }

  Trainer table() {
    auto table = make_sized<sk_trainer>();
    table.rank = rank_;
    table.ranks = group_.ranks();
    table.context = this;
    table.all_gather = [](void* context, const void* mine, std::uint64_t bytes, void* all) {
      auto& self = *static_cast<RowTrainer*>(context);
      self.group_.all_gather(self.rank_, mine, bytes, all);
      return static_cast<sk_error*>(nullptr);
    };
    table.describe = [](void* self, const sk_query* query, sk_state* state, std::uint64_t*) {
      for (const char* name : std::span(query->objects, query->object_count)) {
        const bool is_steady = (query->parts & SK_PART_STEADY) != 0;
        state->objects.push_back(static_cast<RowTrainer*>(self)->object(name, is_steady));
      }
      return static_cast<sk_error*>(nullptr);
    };
    table.log = [](void* self, std::uint32_t, const char* text) {
      if (std::strstr(text, "has waited") != nullptr)
        static_cast<RowTrainer*>(self)->notices.release();
    };
    return Trainer(&table);
  }

  ThreadGroup& group_;
  const int rank_;
  const Holding holding_;

 public:
  std::counting_semaphore<> notices{0};
  std::vector<std::int64_t> row;
  Keeper keeper;
};

}  // namespace shardkeep
