// Each rank writes the optimizer state that it owns, and a share of the replicated weights.
#include "shardkeep/owner_sharding.hpp"
#include "shardkeep/strategy.hpp"

namespace shardkeep {
namespace {

class Zero {
 public:
  static constexpr const char* kName = "zero";
  static constexpr const char* kSummary = "optimizer state divided among the ranks";
  static constexpr std::array kDistributedTypes{"zero_redundancy", "deepspeed_zero1",
                                                "deepspeed_zero2", "deepspeed_zero3"};

  explicit Zero(Options& options)
      : stage_(options.take_integer("stage", 1, kShardsWeights)),
        has_owners_(options.take_choice("split", {"elements", "parameters"}) == "parameters") {}

  std::vector<Piece> plan_save(const Holdings& holdings) const {
    if (stage_ && !fits(*stage_, holdings.distributed_type)) {
      throw std::invalid_argument("option stage = " + std::to_string(*stage_) +
                                  " contradicts the engine, which is " + holdings.distributed_type);
    }
    return share_of_replicas(holdings);
  }

  static std::vector<Piece> plan_load(const Holdings& holdings) {
    return everything_held(holdings);
  }

  // Stage 3 keeps small weights gathered between steps.
  static std::uint32_t after_load(const sk_loaded& loaded) {
    return master_repairs(loaded) | SK_REPAIR_DROP_GATHERED;
  }

  std::unique_ptr<FlatSharding> train(const sk_model_setup& setup) const {
    const std::int64_t stage = stage_.value_or(kShardsGradients);
    const auto weights =
        stage == kShardsWeights ? WeightsStay::kWhileRunning : WeightsStay::kAlways;
    const FlatPolicy policy{.weights = weights, .keeps_whole_gradients = stage < kShardsGradients};
    if (has_owners_) return std::make_unique<OwnerSharding>(setup, policy);
    return std::make_unique<FlatSharding>(setup, policy);
  }

 private:
  static constexpr std::int64_t kShardsGradients = 2;
  static constexpr std::int64_t kShardsWeights = 3;

  static bool fits(std::int64_t stage, const std::string& type) {
    if (type == "zero_redundancy") return stage != kShardsWeights;
    return type == "sharded_by_zero" || type == "deepspeed_zero" + std::to_string(stage);
  }

  std::optional<std::int64_t> stage_;  // unset: whatever the engine does
  bool has_owners_;
};

}  // namespace
}  // namespace shardkeep

const sk_plugin* shardkeep_plugin_v1(const sk_host* host) {
  return shardkeep::Plugin<shardkeep::Zero>::table(host);
}
