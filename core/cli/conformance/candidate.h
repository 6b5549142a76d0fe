// The plugin under test, with every hook watched. A process has one.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "cli/conformance/conformance.h"
#include "strategy/strategy.h"

namespace shardkeep::conformance {

// An error that a hook has returned, which is how a plugin declines what it does not support.
using Refusal = std::optional<Error>;

// One instance for each rank.
using Strategies = std::vector<std::shared_ptr<Strategy>>;

struct Candidate {
  explicit Candidate(const PluginUnderTest& given);

  bool trains() const { return plugin.hooks.lay_out != nullptr; }
  // Leaves `strategies` alone on a refusal.
  Refusal create(int ranks, Strategies& strategies) const;

  const PluginUnderTest& subject;
  LoadedPlugin plugin;
};

// Passes on an error that is core's judgement of a hook's answer.
Refusal refusal_of(const std::function<void()>& action);

// Runs the action for one rank after another. The check fails if only some refuse.
Refusal refusal_of_all(int ranks, const std::function<void(int rank)>& action);

// "1 rank", or "3 ranks".
std::string count_ranks(int ranks);

// What a plugin has accepted and refused in one check.
class Tally {
 public:
  // Returns whether it was accepted.
  bool add(const Refusal& refusal);
  // A check that the plugin has refused throughout has shown nothing.
  Verdict verdict(Outcome if_all_refused = Outcome::kFailed) const;

 private:
  int accepted_ = 0;
  int refused_ = 0;
  std::string first_refusal_;
};

}  // namespace shardkeep::conformance
