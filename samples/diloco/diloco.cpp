// DiLoCo (Douillard et al., 2023). Each replica trains by itself for some steps, with the script's
// own optimizer. Then the replicas' mean distance from their common start, the anchor, is the
// gradient of one outer step with Nesterov momentum, and all go on from the new anchor.
//
// With outer_lr = 1 and outer_momentum = 0 this is local SGD.
#include <shardkeep/strategy.hpp>

namespace {

using shardkeep::FlatSharding;

struct Settings {
  std::int64_t local_steps;
  double outer_lr;
  double outer_momentum;
  std::uint32_t group_size;  // the neighbouring ranks that shard one replica
};

class Training : public FlatSharding {
 public:
  // Each rank's masters divide among the replicas, which share out the outer step and its state.
  Training(const sk_model_setup& setup, const Settings& settings)
      : FlatSharding(setup, {.group_size = settings.group_size,
                             .block = setup.ranks / settings.group_size,
                             .replicas_differ = true}),
        settings_(settings) {}

  sk_layout lay_out(const sk_unit& unit) {
    const std::int64_t number = unit_count_++;
    const sk_layout layout = FlatSharding::lay_out(unit);
    if ((unit.flags & SK_UNIT_TRAINABLE) == 0) return layout;

    const sk_span own = shardkeep::equal_part(layout.masters, replica_, replicas_);
    const auto add_state = [&](const char* name) {
      auto state = shardkeep::make_sized<sk_own_state>();
      state.name = name;
      state.unit = number;
      state.begin = layout.begin + replica_ * own.count;
      state.span = lender_.allocate(unit.master_dtype, own.count);
      return states_.emplace_back(state).span;
    };
    parts_.push_back({layout.masters, own, add_state("anchor"), add_state("momentum")});
    return layout;
  }

  const std::vector<sk_own_state>& list_state() const { return states_; }

  void reset_state(const sk_event& /*event*/) {
    for (const Part& part : parts_) {
      lender_.copy(part.anchor, part.own);
      lender_.zero(part.momentum);
    }
  }

  void finish_step(const sk_event& event) {
    if (event.step % settings_.local_steps != 0) return;
    for (const Part& part : parts_) {
      if (replicas_ > 1) lender_.wait(lender_.reduce_scatter(replicating_, part.own, part.masters));
      outer_step(part);
      if (replicas_ > 1) lender_.wait(lender_.all_gather(replicating_, part.masters));
    }
  }

 private:
  struct Part {
    sk_span masters;
    sk_span own;  // the run of those that this rank makes the outer step for
    sk_span anchor;
    sk_span momentum;
  };

  // `own` comes with the sum of the replicas' weights, and leaves with the new anchor.
  void outer_step(const Part& part) const {
    const sk_span& gradient = part.own;
    lender_.scale(gradient, -1.0 / replicas_);
    lender_.add(gradient, part.anchor);

    lender_.scale(part.momentum, settings_.outer_momentum);
    lender_.add(part.momentum, gradient);
    lender_.add(gradient, part.momentum, settings_.outer_momentum);
    lender_.add(part.anchor, gradient, -settings_.outer_lr);
    lender_.copy(part.own, part.anchor);
  }

  const Settings settings_;
  std::int64_t unit_count_ = 0;
  std::vector<Part> parts_;
  std::vector<sk_own_state> states_;
};

class Diloco {
 public:
  static constexpr const char* kName = "diloco";
  static constexpr const char* kSummary = "replicas train apart, and meet in an outer step";

  explicit Diloco(shardkeep::Options& options)
      : settings_{options.take_integer("local_steps", 1, INT32_MAX).value_or(50),
                  options.take_real("outer_lr", 0, 10).value_or(0.7),
                  options.take_real("outer_momentum", 0, 1).value_or(0.9),
                  static_cast<std::uint32_t>(
                      options.take_integer("group_size", 1, INT32_MAX).value_or(1))} {}

  Training train(const sk_model_setup& setup) const {
    if (setup.ranks % settings_.group_size != 0) {
      throw std::invalid_argument("group_size " + std::to_string(settings_.group_size) +
                                  " does not divide " + std::to_string(setup.ranks) + " ranks");
    }
    return {setup, settings_};
  }

 private:
  Settings settings_;
};

}  // namespace

const sk_plugin* shardkeep_plugin_v1(const sk_host* host) {
  return shardkeep::Plugin<Diloco>::table(host);
}
