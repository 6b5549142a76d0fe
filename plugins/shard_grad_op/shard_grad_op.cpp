// Weights are sharded between steps, and a unit stays gathered from its forward to its backward.
#include "shardkeep/strategy.hpp"

namespace shardkeep {
namespace {

struct ShardGradOp {
  static constexpr const char* kName = "shard_grad_op";
  static constexpr const char* kSummary = "all state sharded; weights stay gathered until backward";
  static constexpr std::array kDistributedTypes{"fsdp1_shard_grad_op", "fsdp2_shard_grad_op"};

  static std::vector<Piece> plan_save(const Holdings& holdings) {
    return share_of_replicas(holdings);
  }

  static std::vector<Piece> plan_load(const Holdings& holdings) {
    return everything_held(holdings);
  }

  // A forward with no backward leaves every unit gathered, and the next forward would reuse it.
  static std::uint32_t after_load(const sk_loaded& loaded) {
    return master_repairs(loaded) | SK_REPAIR_DROP_GATHERED;
  }

  static FlatSharding train(const sk_model_setup& setup) {
    return {setup, {.weights = WeightsStay::kUntilBackward}};
  }
};

}  // namespace
}  // namespace shardkeep

const sk_plugin* shardkeep_plugin_v1(const sk_host* host) {
  return shardkeep::Plugin<shardkeep::ShardGradOp>::table(host);
}
