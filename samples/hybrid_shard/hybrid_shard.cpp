// Shards within each host, or each group of so many neighbouring ranks, and repeats that across the
// groups. Only the gradients' shards then cross from one group to another.
#include <shardkeep/strategy.hpp>

namespace {

std::int64_t ranks_on_each_host(const sk_model_setup& setup) {
  const std::int64_t size =
      1 + std::count(setup.hosts + 1, setup.hosts + setup.ranks, *setup.hosts);
  for (std::uint32_t rank = 0; rank < setup.ranks; ++rank) {
    if (setup.hosts[rank] == rank / size) continue;
    throw std::invalid_argument("each host needs as many ranks, in a row; or set group_size");
  }
  return size;
}

class HybridShard {
 public:
  static constexpr const char* kName = "hybrid_shard";
  static constexpr const char* kSummary = "sharded within groups, replicated across them";

  explicit HybridShard(shardkeep::Options& options)
      : group_size_(options.take_integer("group_size", 1, UINT32_MAX)) {}

  shardkeep::FlatSharding train(const sk_model_setup& setup) const {
    const std::int64_t size = group_size_ ? *group_size_ : ranks_on_each_host(setup);
    if (setup.ranks % size != 0) {
      throw std::invalid_argument("groups of " + std::to_string(size) + " do not divide " +
                                  std::to_string(setup.ranks) + " ranks");
    }
    return {setup, {.group_size = static_cast<std::uint32_t>(size)}};
  }

 private:
  std::optional<std::int64_t> group_size_;
};

}  // namespace

const sk_plugin* shardkeep_plugin_v1(const sk_host* host) {
  return shardkeep::Plugin<HybridShard>::table(host);
}
