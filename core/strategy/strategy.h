// One instance of a plugin, whose answers are checked before anything acts on them.
#pragma once

#include <string>
#include <vector>

#include "base/error.h"
#include "config/config.h"
#include "state/state.h"
#include "strategy/registry.h"

namespace shardkeep {

// A piece of a tensor that this rank holds. Borrows the tensor.
struct HeldPiece {
  const Tensor* tensor = nullptr;
  View view;
};

// The planning calls may run on several threads at once.
class Strategy {
 public:
  Strategy(const LoadedPlugin& plugin, const std::vector<Option>& options, int rank, int ranks);
  ~Strategy();
  Strategy(const Strategy&) = delete;
  Strategy& operator=(const Strategy&) = delete;

  const std::string& name() const { return plugin_.name; }
  const sk_plugin& hooks() const { return plugin_.hooks; }
  const sk_strategy* instance() const { return instance_; }

  // Each piece lies in what the rank holds. Coverage is for whoever sees all ranks' plans.
  std::vector<HeldPiece> plan_save(const Object& object) const;

  // The pieces cover what the rank holds exactly once.
  std::vector<HeldPiece> plan_load(const Object& object) const;

  // Returns SK_REPAIR_*.
  std::uint32_t after_load(const Object& object, bool weights_only);

 private:
  using PlanHook = decltype(sk_plugin::plan_save);
  std::vector<HeldPiece> plan(PlanHook hook, const Object& object) const;
  Error blame(const Error& error, const Object& object) const;

  const LoadedPlugin plugin_;  // a copy, since a sharding may outlive the registry
  sk_strategy* instance_ = nullptr;
};

// What core lends to plugins.
const sk_host& host_table();

}  // namespace shardkeep
