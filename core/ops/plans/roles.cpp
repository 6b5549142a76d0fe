#include "ops/plans/roles.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "base/error.h"
#include "format/names.h"
#include "state/own_replicas.h"

namespace shardkeep {
namespace {

using ByRank = std::vector<std::pair<int, const Summary*>>;

bool has(const std::vector<int>& ranks, int rank) {
  return std::binary_search(ranks.begin(), ranks.end(), rank);
}

void check_same_shapes(const ByRank& trackers, int lead, const Summary& first) {
  std::vector<int> others;
  for (const auto& [rank, summary] : trackers) {
    const std::uint64_t shapes = summary->trainable_shapes;
    const bool has_others =
        shapes != 0 && first.trainable_shapes != 0 && shapes != first.trainable_shapes;
    if (summary->is_split != first.is_split || (has_others && !first.is_split))
      others.push_back(rank);
  }
  if (others.empty()) return;
  throw Error(SK_ERROR_RANKS,
              "'{}' is not sharded, yet its weights have other names or shapes on {} than on rank "
              "{}. A checkpoint would have only one rank's. Declare shards with declare_shard(), "
              "and a pipeline's stages with stage(), on all ranks",
              first.info.name, list_ranks(others), lead);
}

// Adds to `stale` an object that has moved on a caller, but that a peer gives as it was at the
// mark.
void assign(Roles& roles, const ByRank& trackers, const std::vector<int>& callers, Names& stale) {
  auto lead = std::find_if(trackers.begin(), trackers.end(),
                           [&](const auto& tracker) { return has(callers, tracker.first); });
  if (lead == trackers.end()) {
    lead = trackers.begin();
    if (!lead->second->info.per_rank && !lead->second->left_out) {
      return roles.warnings.push_back(fmt::format(
          "'{}' is left out, since no rank that called tracks it. Track it on the rank that saves",
          lead->second->info.name));
    }
  }
  if (lead->second->left_out) return;
  check_same_shapes(trackers, lead->first, *lead->second);
  Role role{.info = lead->second->info, .lead = lead->first};
  bool has_moved = false;
  bool has_stale_peer = false;
  for (const auto& [rank, summary] : trackers) {
    role.info.bound_to_layout = role.info.bound_to_layout || summary->info.bound_to_layout;
    role.info.without_frozen = role.info.without_frozen && !summary->frozen_changed;
    const bool is_caller = has(callers, rank);
    // A peer whose buffers were the lead's at the mark has moved them the same way since, as
    // AveragedModel does its count.
    const bool follows = !is_caller && !role.info.per_rank && lead->second->moved &&
                         summary->local_digest == lead->second->local_digest_at_mark;
    if (!follows && summary->local_digest != lead->second->local_digest) {
      role.own_locals.add(rank);
    }
    has_stale_peer = has_stale_peer || (!is_caller && !follows);
    if (!is_caller) continue;
    has_moved = has_moved || summary->moved;
    const bool agrees = summary->replicated_digest == lead->second->replicated_digest;
    (agrees ? role.writers : role.own_replicas).add(rank);
  }
  if (has_moved && has_stale_peer) stale.push_back(show_object(role.info.name));
  // A second copy of a model or an optimizer is too much to keep unasked.
  if (role.info.kind != SK_KIND_OTHER && !role.own_replicas.empty()) {
    roles.warnings.push_back(
        fmt::format("'{}' is saved as rank {} has it; on {} it differs. If that is not meant, keep "
                    "it in sync, or track each rank's under a name of its own",
                    role.info.name, role.lead, list_ranks(role.own_replicas.list())));
    role.own_replicas = {};
  }
  roles.objects.push_back(std::move(role));
}

}  // namespace

Roles assign_roles(const std::vector<std::vector<Summary>>& summaries,
                   const std::vector<int>& callers) {
  Names order;
  Names moved;
  std::map<std::string, ByRank> trackers;
  for (int rank = 0; rank < std::ssize(summaries); ++rank) {
    for (const Summary& summary : summaries[rank]) {
      const std::string& name = summary.info.name;
      ByRank& its = trackers[name];
      if (its.empty()) order.push_back(name);
      its.emplace_back(rank, &summary);
    }
  }
  Roles roles;
  for (const std::string& name : order) assign(roles, trackers[name], callers, moved);
  if (!moved.empty()) {
    roles.warnings.push_back(
        fmt::format("only {} called save, and there {} changed after the last optimizer step or "
                    "mark(). The other ranks' RNG state, buffers and per-rank state are saved as "
                    "they were then, so a resume may not be exact. Save on all ranks, or call "
                    "keeper.mark() on all ranks just before",
                    list_ranks(callers), list_names(moved)));
  }
  return roles;
}

Share take_share(Object object, const Role& role, int rank) {
  std::set<std::uint32_t> shared{SK_SPREAD_SHARDED};
  std::set<std::uint32_t> own{SK_SPREAD_PRIVATE};
  if (role.writers.contains(rank)) shared.insert(SK_SPREAD_REPLICATED);
  if (role.own_replicas.contains(rank)) own.insert(SK_SPREAD_REPLICATED);
  if (role.lead == rank) shared.insert(SK_SPREAD_LOCAL);
  if (role.own_locals.contains(rank)) own.insert(SK_SPREAD_LOCAL);
  Share share{object.take(shared), object.take(own)};

  const std::uint32_t place = role.writers.count_below(rank);
  const std::uint32_t writers = role.writers.size();
  for (Tensor& tensor : share.shared.tensors) {
    if (tensor.spread == SK_SPREAD_SHARDED) continue;
    const bool replicated = tensor.spread == SK_SPREAD_REPLICATED;
    tensor.replica = replicated ? place : 0;
    tensor.replicas = replicated ? writers : 1;
  }
  if (role.lead != rank) {
    std::erase_if(share.shared.values,
                  [](const Value& value) { return value.spread == SK_SPREAD_REPLICATED; });
  }
  const Object later = set_later_replicas_aside(share.shared);
  std::ranges::copy(later.tensors, std::back_inserter(share.own.tensors));
  std::ranges::copy(later.values, std::back_inserter(share.own.values));
  if (role.info.bound_to_layout || role.info.replicas_differ) {
    share.own.values.push_back({layout_value_name(object.name), Json(object.layout).dump()});
  }
  return share;
}

std::string layout_value_name(const std::string& object) { return "@layout/" + object; }

}  // namespace shardkeep
