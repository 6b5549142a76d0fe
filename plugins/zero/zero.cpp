// Each rank writes the optimizer state that it owns, and a share of the replicated weights.
#include "shardkeep/strategy.hpp"

namespace shardkeep {
namespace {

class Zero {
 public:
  static constexpr const char* kName = "zero";
  static constexpr const char* kSummary = "optimizer state divided among the ranks";
  static constexpr std::array kDistributedTypes{"zero_redundancy"};

  explicit Zero(Options& options) : stage_(options.take_integer("stage", 1, kShardsWeights)) {}

  std::vector<Piece> plan_save(const Holdings& holdings) const {
    if (stage_ && holdings.kind == SK_KIND_MODEL) {
      const bool sharded = holdings.first_sharded() != nullptr;
      if (sharded != (*stage_ == kShardsWeights) && !holdings.tensors.empty()) {
        throw std::invalid_argument(
            "option stage = " + std::to_string(*stage_) + " contradicts the engine, which " +
            (sharded ? "shards the weights" : "keeps the weights whole on every rank"));
      }
    }
    return share_of_replicas(holdings);
  }

  static std::vector<Piece> plan_load(const Holdings& holdings) {
    return everything_held(holdings);
  }

  static std::uint32_t after_load(const sk_loaded& loaded) { return master_repairs(loaded); }

 private:
  static constexpr std::int64_t kShardsWeights = 3;

  std::optional<std::int64_t> stage_;  // unset: whatever the engine does
};

}  // namespace
}  // namespace shardkeep

const sk_plugin* shardkeep_plugin_v1(const sk_host* host) {
  return shardkeep::Plugin<shardkeep::Zero>::table(host);
}
