// Gives each parameter an owner, and rounds the gradients to bf16. It is right, except for the one
// mistake that its option `fault` names. With `reports`, it refuses the model with what it has
// seen.
#include "shardkeep/owner_sharding.hpp"
#include "shardkeep/strategy.hpp"

namespace {

using shardkeep::LentCalls;
using shardkeep::OwnerSharding;

std::string show(const sk_model_setup& setup) {
  std::string text = "hosts";
  for (std::uint32_t rank = 0; rank < setup.ranks; ++rank) {
    text += " " + std::to_string(setup.hosts[rank]);
  }
  for (const sk_unit& unit : shardkeep::read_sized_array(setup.units, setup.unit_count)) {
    text += ";";
    for (const auto& one : shardkeep::read_sized_array(unit.parameters, unit.parameter_count)) {
      text.append(" ").append(one.name).append("(");
      for (std::uint32_t d = 0; d < one.ndim; ++d) text += std::to_string(one.shape[d]) + ",";
      text += ")@" + std::to_string(one.offset);
    }
  }
  return text;
}

class Training : public OwnerSharding {
 public:
  Training(const sk_model_setup& setup, shardkeep::FlatPolicy policy, std::string fault)
      : OwnerSharding(setup, policy), fault_(std::move(fault)), block_(policy.block) {
    if (fault_ == "reports") throw std::runtime_error(show(setup));
    // As if every host had as many ranks as the last rank's.
    const std::uint32_t last = setup.hosts[setup.ranks - 1];
    if (fault_ == "equal_hosts")
      lender_.split(std::count(setup.hosts, setup.hosts + setup.ranks, last));
  }

 private:
  Cut cut(Unit& unit, const sk_unit& given) override {
    Cut runs = OwnerSharding::cut(unit, given);
    if (runs.begin % block_ != 0 || runs.count % block_ != 0)
      throw std::logic_error("a block is cut");
    offsets_.assign(given.parameter_count, 0);
    if (fault_ == "overlaps") unit.layout.offsets = offsets_.data();
    if (fault_ == "cuts" && runs.count > 1) runs.count = 1;
    unit.layout.gradient_tolerance = fault_ == "undeclared"      ? 0
                                     : fault_ == "understated"   ? 1e-4
                                     : fault_ == "any_tolerance" ? 1
                                                                 : 1.0 / 128;
    if (fault_ == "coarse_weights") unit.layout.weight_tolerance = 1e-3;
    return runs;
  }

  void finish_gather(const Unit& unit) override {
    if (fault_.ends_with("weights")) round_to_int8(unit.layout.weights);
  }

  // As one block, with the padding in it.
  void round_to_int8(const sk_span& span) const {
    if (span.count == 0) return;
    const sk_span codes = lender_.allocate("I8", span.count);
    const sk_span scale = lender_.allocate("F32", 1);
    lender_.quantize(codes, scale, span);
    lender_.dequantize(span, codes, scale);
  }

  Works start_reduction(const Unit& unit) override {
    const sk_span& gradients = unit.layout.gradients;
    if (fault_ == "none_but_int8") {
      round_to_int8(gradients);
      return OwnerSharding::start_reduction(unit);
    }
    // Steps of 1/4096 do for gradients of about 1, and not for small ones.
    const bool is_fixed = fault_ == "fixed_point";
    const sk_span narrow = lender_.allocate(is_fixed ? "F16" : "BF16", gradients.count);
    lender_.scale(gradients, is_fixed ? 1.0 / 4096 : 1);
    lender_.copy(narrow, gradients);
    lender_.copy(gradients, narrow);
    lender_.scale(gradients, is_fixed ? 4096 : 1);
    misuse();
    return OwnerSharding::start_reduction(unit);
  }

  void finish_reduction(const Unit& unit) override {
    OwnerSharding::finish_reduction(unit);
    const sk_span& own = unit.layout.master_gradients;
    if (fault_ == "reads_others") lender_.copy(own, {unit.layout.gradients.buffer, 0, own.count});
  }

  void misuse() const {
    const sk_span floats = lender_.allocate("F32", 12);
    const sk_span others = lender_.allocate("F32", 12);
    const sk_span codes = lender_.allocate("I8", 12);
    const auto wait = [&](LentCalls::Work work) { lender_.wait(work); };
    LentCalls::Counts to_first(size_);
    LentCalls::Counts to_itself(size_);
    to_first[0] = to_itself[place_] = 12;
    if (fault_ == "no_such_root") wait(lender_.broadcast(reducing_, floats, size_));
    if (fault_ == "own_root") wait(lender_.reduce(reducing_, floats, place_));
    if (fault_ == "short_counts")
      wait(lender_.all_gather(reducing_, floats, LentCalls::Counts(size_, 1)));
    if (fault_ == "own_counts") wait(lender_.all_gather(reducing_, floats, to_itself));
    if (fault_ == "exchange_in_place") wait(lender_.all_to_all(reducing_, floats, floats));
    if (fault_ == "unexpected") {
      const sk_span sent{floats.buffer, 0, place_ == 0 ? 12 : 0};
      wait(lender_.all_to_all(reducing_, others, to_first, sent,
                              place_ == 0 ? to_first : LentCalls::Counts(size_)));
    }
    if (fault_ == "scales_codes") lender_.scale(codes, 2);
    if (fault_ == "adds_in_place") lender_.add(floats, floats);
    if (fault_ == "adds_too_far") lender_.add(floats, {others.buffer, 1, 12});
    if (fault_ == "unequal_blocks") lender_.quantize(codes, {others.buffer, 0, 5}, floats);
    if (fault_ == "freed_codes") {
      lender_.free(codes);
      lender_.dequantize(floats, codes, others);
    }
  }

  const std::string fault_;
  const std::int64_t block_;
  LentCalls::Counts offsets_;
};

struct LossyOwners {
  static constexpr const char* kName = "lossy_owners";
  static constexpr const char* kSummary = "for tests";

  explicit LossyOwners(shardkeep::Options& options) {
    if (const auto option = options.take("fault")) fault = option->text;
    policy.group_size = options.take_integer("group_size", 1, 8).value_or(0);
    policy.block = options.take_integer("block", 1, 128).value_or(1);
    policy.replicas_differ = options.take_boolean("apart").value_or(false);
  }

  Training train(const sk_model_setup& setup) const { return {setup, policy, fault}; }

  shardkeep::FlatPolicy policy;
  std::string fault;
};

}  // namespace

const sk_plugin* shardkeep_plugin_v1(const sk_host* host) {
  return shardkeep::Plugin<LossyOwners>::table(host);
}
