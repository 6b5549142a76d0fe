// Every rank holds everything, so the ranks that call share out the writing.
#include "shardkeep/strategy.hpp"

namespace shardkeep {
namespace {

struct Ddp {
  static constexpr const char* kName = "ddp";
  static constexpr const char* kSummary = "weights and optimizer state whole on every rank";
  static constexpr std::array kDistributedTypes{"local", "ddp", "fsdp1_no_shard",
                                                "deepspeed_zero0"};

  static std::vector<Piece> plan_save(const Holdings& holdings) {
    if (const sk_tensor* sharded = holdings.first_sharded()) {
      throw std::invalid_argument(std::string(sharded->name) + " is sharded, but type '" +
                                  holdings.distributed_type + "' says that nothing is");
    }
    return share_of_replicas(holdings);
  }

  static std::vector<Piece> plan_load(const Holdings& holdings) {
    return everything_held(holdings);
  }

  // Under mixed precision, the narrow weights are a copy.
  static std::uint32_t after_load(const sk_loaded& loaded) {
    return master_repairs(loaded) | SK_REPAIR_DROP_GATHERED;
  }

  static FlatSharding train(const sk_model_setup& setup) { return {setup, {.group_size = 1}}; }
};

}  // namespace
}  // namespace shardkeep

const sk_plugin* shardkeep_plugin_v1(const sk_host* host) {
  return shardkeep::Plugin<shardkeep::Ddp>::table(host);
}
