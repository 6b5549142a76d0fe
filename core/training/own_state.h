// What a strategy keeps for a model beside the masters, as an object that saves and loads know.
#pragma once

#include <atomic>
#include <span>
#include <string>
#include <vector>

#include "shardkeep/plugin.h"
#include "shardkeep/sharding.h"
#include "state/state.h"
#include "training/checked_lender.h"
#include "training/units.h"

namespace shardkeep {

// `describe` may run on any thread, between two steps.
class OwnState {
 public:
  // Of a state that follows a unit, each parameter has a tensor, so that units may change.
  struct Part {
    std::string key;
    Shape shape;
    std::int64_t flat_begin = 0;
    sk_span span{};  // with no buffer if it is in the plugin's own memory
    CheckedLender::Place place;
    bool differs = false;
    std::uint32_t replica = 0;
  };

  explicit OwnState(std::string distributed_type) : type_(std::move(distributed_type)) {}

  // Throws if the list breaks a rule.
  void adopt(std::span<const sk_own_state> listed, const Units& units, CheckedLender& lender);
  // Lets a load tell whether each rank has the same parts of the same replica as in the save.
  void note_layout(const std::vector<sk_placement>& placements, int ranks);

  const std::vector<Part>& parts() const { return parts_; }
  // The state has no values until there has been one.
  std::int64_t steps() const { return steps_; }
  void set_steps(std::int64_t steps) { steps_ = steps; }

  Object describe(const std::string& name, std::uint32_t parts) const;
  // Returns the destination, and changes nothing that a save reads.
  Object prepare_load(const sk_object& offered);
  std::int64_t offered_steps() const { return offered_steps_; }

 private:
  Object to_object(const std::string& name, bool with_tensors, bool with_spans) const;

  const std::string type_;
  std::vector<Part> parts_;
  bool may_differ_ = false;
  std::string layout_;  // empty unless replicas differ
  std::atomic<std::int64_t> steps_ = 0;
  std::int64_t offered_steps_ = 0;
};

}  // namespace shardkeep
