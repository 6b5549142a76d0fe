// Shards within each group of neighbouring ranks, such as one host's, and repeats that across the
// groups. Only the gradients' shards then cross from one group to another.
#include <shardkeep/strategy.hpp>

namespace {

class HybridShard {
 public:
  static constexpr const char* kName = "hybrid_shard";
  static constexpr const char* kSummary = "sharded within groups, replicated across them";
  // It serves the models that it shards itself, and no other engine's.
  static constexpr std::array<const char*, 0> kDistributedTypes{};

  explicit HybridShard(shardkeep::Options& options)
      : group_size_(options.take_integer("group_size", 1, UINT32_MAX).value_or(2)) {}

  shardkeep::FlatSharding train(const sk_model_setup& setup) const {
    if (setup.ranks % group_size_ != 0) {
      throw std::invalid_argument("group_size " + std::to_string(group_size_) +
                                  " does not divide " + std::to_string(setup.ranks) + " ranks");
    }
    return {setup, {.group_size = static_cast<std::uint32_t>(group_size_)}};
  }

  static std::vector<shardkeep::Piece> plan_save(const shardkeep::Holdings& holdings) {
    return shardkeep::share_of_replicas(holdings);
  }

  static std::vector<shardkeep::Piece> plan_load(const shardkeep::Holdings& holdings) {
    return shardkeep::everything_held(holdings);
  }

  static std::uint32_t after_load(const sk_loaded& /*loaded*/) { return SK_REPAIR_DROP_GATHERED; }

 private:
  std::int64_t group_size_;
};

}  // namespace

const sk_plugin* shardkeep_plugin_v1(const sk_host* host) {
  return shardkeep::Plugin<HybridShard>::table(host);
}
