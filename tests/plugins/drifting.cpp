// Local SGD with each kind of state: a counter in its own memory, an average that all ranks have
// alike, and a drift that each has for itself. It is right, except for the one mistake that its
// option `fault` names.
#include "shardkeep/strategy.hpp"

namespace {

using shardkeep::FlatSharding;

constexpr std::int64_t kPeriod = 5;
// With the faults `late`, `busy_and_late` and `none_but_late`, all ranks share these steps.
constexpr std::int64_t kSharedSteps = 20;

class Training : public FlatSharding {
 public:
  Training(const sk_model_setup& setup, std::string fault)
      : FlatSharding(setup, {.group_size = 1, .replicas_differ = fault != "own_step"}),
        fault_(std::move(fault)),
        all_(lender_.split(setup.ranks)) {
    if (fault_ == "hidden_counter") return;
    sk_own_state& counter = add_state("counter", -1, {0, 0, 1});
    counter.data = &counter_;
    counter.dtype = fault_ == "no_dtype" ? nullptr : "I64";
  }

  sk_layout lay_out(const sk_unit& unit) {
    sk_layout layout = FlatSharding::lay_out(unit);
    const std::int64_t number = std::ssize(parts_);
    if (fault_ == "undeclared" || is_late() || (fault_ == "mixed" && number == 0)) {
      layout.flags = 0;
    }
    const auto allocate = [&] { return lender_.allocate(unit.master_dtype, unit.elements); };
    const Part& part = parts_.emplace_back(Part{layout, allocate(), allocate()});
    if (layout.gradients.buffer == 0) return layout;
    if (fault_ != "hidden_average") {
      add_state("average", number, part.average).span.count -= fault_ == "gap" ? 1 : 0;
    }
    sk_own_state& drift = add_state(fault_ == "twice" ? "average" : "drift", number, part.drift);
    drift.flags = fault_ == "undeclared_state" ? 0 : SK_OWN_STATE_DIFFERS;
    drift.replica = replica_;
    return layout;
  }

  const std::vector<sk_own_state>& list_state() const { return states_; }

  void reset_state(const sk_event& /*event*/) {
    if (fault_ != "no_reset") counter_ = 0;
    for (const Part& part : parts_) {
      lender_.copy(part.average, part.layout.masters);
      lender_.zero(part.drift);
    }
  }

  void after_backward(const sk_event& event) {
    FlatSharding::after_backward(event);
    const Part& part = parts_[event.unit];
    const sk_span& gradients = part.layout.gradients;
    if (gradients.buffer == 0 || (event.flags & SK_EVENT_SYNCHRONIZES) == 0) return;
    if (fault_ == "early") lender_.add(part.drift, gradients);
    if (fault_ == "frees") lender_.free(part.drift);
    if (!is_shared(event.step)) return;
    lender_.wait(lender_.all_reduce(all_, gradients));
    if (!is_late()) lender_.scale(gradients, 1.0 / replicas_);
  }

  void finish_step(const sk_event& event) {
    const bool meets = ++counter_ % kPeriod == 0 && !is_shared(event.step - 1);
    if (fault_ == "busy_and_late")
      lender_.wait(lender_.all_reduce(all_, lender_.allocate("F32", 1)));
    for (const auto& [layout, average, drift] : parts_) {
      if (layout.gradients.buffer == 0) continue;
      lender_.add(drift, layout.master_gradients, -0.01);
      if (!meets) continue;
      lender_.add(layout.masters, drift);
      lender_.zero(drift);
      lender_.wait(lender_.all_reduce(all_, layout.masters));
      lender_.scale(average, 0.5);
      lender_.add(average, layout.masters, 0.5 / replicas_);
      lender_.copy(layout.masters, average);
      if (fault_ == "own_step") lender_.scale(layout.masters, 1 + 0.01 * replica_);
    }
  }

 private:
  struct Part {
    sk_layout layout;
    sk_span average;
    sk_span drift;
  };

  bool is_late() const { return fault_ == "late" || fault_ == "busy_and_late"; }

  bool is_shared(std::int64_t step) const {
    return fault_.ends_with("late") && step < kSharedSteps;
  }

  sk_own_state& add_state(const char* name, std::int64_t unit, const sk_span& span) {
    return states_.emplace_back(sk_own_state{sizeof(sk_own_state), 0, name, unit, 0, span});
  }

  const std::string fault_;
  const shardkeep::LentCalls::Group all_;
  std::int64_t counter_ = 0;
  std::vector<Part> parts_;
  std::vector<sk_own_state> states_;
};

struct Drifting {
  static constexpr const char* kName = "drifting";
  static constexpr const char* kSummary = "for tests";

  explicit Drifting(shardkeep::Options& options) {
    if (const auto option = options.take("fault")) fault = option->text;
  }

  Training train(const sk_model_setup& setup) const { return {setup, fault}; }

  std::string fault;
};

}  // namespace

const sk_plugin* shardkeep_plugin_v1(const sk_host* host) {
  return shardkeep::Plugin<Drifting>::table(host);
}
