// Weights are sharded except while a unit runs. Where groups of ranks repeat a shard, they share
// out its writing.
#include "shardkeep/strategy.hpp"

namespace shardkeep {
namespace {

struct FullShard {
  static constexpr const char* kName = "full_shard";
  static constexpr const char* kSummary = "all state sharded; weights freed after each forward";
  static constexpr std::array kDistributedTypes{"fsdp1_full_shard", "fsdp2_full_shard", "dtensor"};

  static std::vector<Piece> plan_save(const Holdings& holdings) {
    return share_of_replicas(holdings);
  }

  static std::vector<Piece> plan_load(const Holdings& holdings) {
    return everything_held(holdings);
  }

  // The outermost unit stays gathered after a forward with no backward.
  static std::uint32_t after_load(const sk_loaded& loaded) {
    return master_repairs(loaded) | SK_REPAIR_DROP_GATHERED;
  }

  static FlatSharding train(const sk_model_setup& setup) {
    return {setup, {.weights = WeightsStay::kWhileRunning}};
  }
};

}  // namespace
}  // namespace shardkeep

const sk_plugin* shardkeep_plugin_v1(const sk_host* host) {
  return shardkeep::Plugin<shardkeep::FullShard>::table(host);
}
