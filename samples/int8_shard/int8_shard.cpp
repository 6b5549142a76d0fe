// full_shard with less traffic, after ZeRO++ (Wang et al., 2023). Weights travel as int8, with a
// scale for each block, and gradients as bf16. The masters, and so the checkpoints, stay exact.
#include <map>
#include <shardkeep/strategy.hpp>
#include <string_view>

namespace {

using shardkeep::equal_part;
using shardkeep::FlatSharding;

bool is_float(std::string_view dtype) {
  return dtype == "F32" || dtype == "BF16" || dtype == "F16" || dtype == "F64";
}

class Training : public FlatSharding {
 public:
  // No block lies on two ranks, so the weights are the same on any number of them.
  Training(const sk_model_setup& setup, std::int64_t block, bool keeps_codes)
      : FlatSharding(setup, {.block = block}), block_(block), keeps_codes_(keeps_codes) {}

  void before_forward(const sk_event& event) {
    is_backward_ = false;
    FlatSharding::before_forward(event);
  }

  void before_backward(const sk_event& event) {
    is_backward_ = true;
    FlatSharding::before_backward(event);
  }

  void after_step(const sk_event& event) {
    FlatSharding::after_step(event);
    for (auto& [number, wire] : wires_) drop_codes(wire);
  }

 private:
  // A unit in the forms that it travels in. Each is resident only while it is needed.
  struct Wire {
    sk_span codes;
    sk_span scales;
    sk_span sent;
    sk_span received;
    bool has_codes = false;
  };

  Cut cut(Unit& unit, const sk_unit& given) override {
    const Cut runs = FlatSharding::cut(unit, given);
    if (!is_float(given.master_dtype)) return runs;
    // Half of one of 127 steps, and the rounding to bf16's 8 bits. A narrow forward rounds again.
    const bool is_narrow = std::string_view(given.compute_dtype).ends_with("16");
    unit.layout.weight_tolerance = 0.5 / 127 + (is_narrow ? 1.0 / 128 : 0);
    unit.layout.gradient_tolerance = 1.0 / 256;
    const auto reserve = [&](const char* dtype, std::int64_t count) {
      const sk_span span = lender_.allocate(dtype, count);
      lender_.free(span);
      return span;
    };
    const std::int64_t gradients = unit.trainable ? runs.whole : 0;
    wires_[unit.number] = {reserve("I8", runs.whole), reserve("F32", runs.whole / block_),
                           reserve("BF16", gradients), reserve("BF16", gradients)};
    return runs;
  }

  Works start_gather(const Unit& unit) override {
    if (!wires_.contains(unit.number)) return FlatSharding::start_gather(unit);
    const Wire& wire = wires_.at(unit.number);
    if (wire.has_codes && is_backward_) {
      finish_gather(unit);
      return {};
    }
    lender_.make_resident(wire.codes);
    lender_.make_resident(wire.scales);
    lender_.quantize(equal_part(wire.codes, place_, size_), equal_part(wire.scales, place_, size_),
                     unit.layout.masters);
    return {lender_.all_gather(gathering_, wire.codes),
            lender_.all_gather(gathering_, wire.scales)};
  }

  // This rank's own part goes through the codes too, so that all ranks run the same model.
  void finish_gather(const Unit& unit) override {
    if (!wires_.contains(unit.number)) return;
    Wire& wire = wires_.at(unit.number);
    lender_.dequantize(unit.layout.weights, wire.codes, wire.scales);
    wire.has_codes = true;
    if (is_backward_ || !keeps_codes_) drop_codes(wire);
  }

  void drop_codes(Wire& wire) const {
    lender_.free(wire.codes);
    lender_.free(wire.scales);
    wire.has_codes = false;
  }

  // A reduce-scatter would round after every addition. This rounds once, and adds at full width.
  Works start_reduction(const Unit& unit) override {
    if (!wires_.contains(unit.number)) return FlatSharding::start_reduction(unit);
    const Wire& wire = wires_.at(unit.number);
    lender_.make_resident(wire.sent);
    lender_.make_resident(wire.received);
    lender_.copy(wire.sent, unit.layout.gradients);
    return {lender_.all_to_all(reducing_, wire.received, wire.sent)};
  }

  void finish_reduction(const Unit& unit) override {
    if (!wires_.contains(unit.number)) return;
    const Wire& wire = wires_.at(unit.number);
    const sk_span& sum = unit.layout.master_gradients;
    lender_.copy(sum, equal_part(wire.received, 0, size_));
    for (std::uint32_t place = 1; place < size_; ++place) {
      lender_.add(sum, equal_part(wire.received, place, size_));
    }
    lender_.free(wire.sent);
    lender_.free(wire.received);
  }

  const std::int64_t block_;
  const bool keeps_codes_;
  bool is_backward_ = false;
  std::map<std::size_t, Wire> wires_;  // by unit, but for those of integers
};

class Int8Shard {
 public:
  static constexpr const char* kName = "int8_shard";
  static constexpr const char* kSummary = "all state sharded; int8 gathers and bf16 gradients";

  explicit Int8Shard(shardkeep::Options& options)
      : block_(options.take_integer("block", 1, 1 << 20).value_or(128)),
        keeps_codes_(options.take_boolean("keep_codes").value_or(false)) {}

  Training train(const sk_model_setup& setup) const { return {setup, block_, keeps_codes_}; }

 private:
  std::int64_t block_;
  // From the forward to the backward: a byte for each weight on every rank, for half the gathers.
  bool keeps_codes_;
};

}  // namespace

const sk_plugin* shardkeep_plugin_v1(const sk_host* host) {
  return shardkeep::Plugin<Int8Shard>::table(host);
}
