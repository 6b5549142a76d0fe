#include "ops/plans/replicas.h"

#include <algorithm>
#include <map>
#include <unordered_map>

#include "base/checksum.h"
#include "base/text.h"
#include "state/digest.h"

namespace shardkeep {
namespace {

// A local tensor may have another shape on each rank.
std::uint64_t key_of_part(const Tensor& tensor) {
  Checksum sum;
  sum.add_field(tensor.info.name);
  if (tensor.spread == SK_SPREAD_LOCAL) return sum.value();
  sum.add_field(std::array{tensor.frozen});
  for (const View& view : tensor.views) {
    sum.add_field(view.box.offsets);
    sum.add_field(view.box.sizes);
  }
  return sum.value();
}

std::uint64_t hash_of_texts(std::string_view first, std::string_view second) {
  Checksum sum;
  sum.add_field(first);
  sum.add_field(second);
  return sum.value();
}

}  // namespace

Holders find_holders(const std::vector<PartKeys>& by_rank) {
  std::map<std::uint64_t, std::vector<int>> ranks_of_key;
  for (int rank = 0; rank < std::ssize(by_rank); ++rank) {
    for (const std::uint64_t key : by_rank[rank]) ranks_of_key[key].push_back(rank);
  }
  Holders holders;
  std::map<std::vector<int>, std::size_t> numbers;
  for (const auto& [key, ranks] : ranks_of_key) {
    if (ranks.size() == 1) continue;
    const auto [group, is_new] = numbers.try_emplace(ranks, numbers.size());
    if (is_new) holders.groups.push_back(ranks);
    holders.group_of_key.emplace_back(key, group->second);
  }
  return holders;
}

std::string explain_conflict(const std::vector<std::vector<PartDigest>>& by_rank) {
  std::map<std::uint64_t, std::pair<int, std::uint64_t>> firsts;
  for (int rank = 0; rank < std::ssize(by_rank); ++rank) {
    for (const auto& [key, shown, digest] : by_rank[rank]) {
      const auto [holder, first] = firsts.try_emplace(key, rank, digest).first->second;
      if (first == digest) continue;
      if (holder == rank)
        return fmt::format("rank {} holds {} twice, with different values", rank, shown);
      return fmt::format("rank {} and rank {} both hold {}, with different values", holder, rank,
                         shown);
    }
  }
  return "two ranks hold one part with different values";
}

bool has_replicas_to_find(const State& state) {
  return std::ranges::any_of(state, [](const Object& object) {
    return object.has(SK_OBJECT_SPLIT) ||
           std::ranges::any_of(object.tensors, &Tensor::finds_replicas);
  });
}

Parts::Parts(State& state) : state_(state) {
  for (Object& object : state) {
    for (Tensor& tensor : object.tensors) {
      if (!tensor.finds_replicas || (tensor.views.empty() && tensor.spread != SK_SPREAD_LOCAL))
        continue;
      parts_.push_back({.tensor = &tensor});
      keys_.push_back(key_of_part(tensor));
    }
    for (Value& value : object.values) {
      if (!object.has(SK_OBJECT_SPLIT) || value.spread != SK_SPREAD_LOCAL) continue;
      parts_.push_back({.value = &value});
      keys_.push_back(hash_of_texts("value", value.name));
    }
  }
}

void Parts::place(const Holders& holders, int rank) {
  const std::unordered_map<std::uint64_t, std::size_t> group_of_key(holders.group_of_key.begin(),
                                                                    holders.group_of_key.end());
  std::unordered_map<std::uint64_t, std::uint32_t> earlier;  // on this rank
  for (std::size_t i = 0; i < parts_.size(); ++i) {
    Part& part = parts_[i];
    const auto found = group_of_key.find(keys_[i]);
    const bool is_repeated = found != group_of_key.end();
    part.replica = 0;
    part.replicas = 1;
    if (is_repeated) {
      const std::vector<int>& group = holders.groups.at(found->second);
      part.replica = std::ranges::lower_bound(group, rank) - group.begin() + earlier[keys_[i]]++;
      part.replicas = group.size();
    }
    if (part.spread() == SK_SPREAD_LOCAL) continue;
    part.tensor->replica = part.replica;
    part.tensor->replicas = part.replicas;
    part.tensor->holders = is_repeated ? found->second + 1 : 0;
  }
}

Balance Parts::weigh(bool in_full) {
  // Local ones are expected to differ, and a sample could miss that.
  for (const bool are_local : {false, true}) {
    std::vector<Part*> read;
    std::vector<const Tensor*> tensors;
    for (Part& part : parts_) {
      if (part.replicas == 1 || (part.spread() == SK_SPREAD_LOCAL) != are_local) continue;
      if (part.value != nullptr) {
        part.digest = hash_of_texts(part.value->name, part.value->json);
      } else {
        tensors.push_back(read.emplace_back(&part)->tensor);
      }
    }
    const std::vector<std::uint64_t> digests = digest_each(tensors, in_full || are_local);
    for (std::size_t i = 0; i < read.size(); ++i) read[i]->digest = digests[i];
  }
  Balance balance;
  for (const Part& part : parts_) {
    const std::uint64_t weight = part.replica == 0 ? std::uint64_t{1} - part.replicas : 1;
    (part.spread() == SK_SPREAD_LOCAL ? balance.local : balance.sharded) += weight * part.digest;
  }
  return balance;
}

std::vector<PartDigest> Parts::digests() const {
  std::vector<PartDigest> digests;
  for (std::size_t i = 0; i < parts_.size(); ++i) {
    if (parts_[i].replicas == 1 || parts_[i].spread() == SK_SPREAD_LOCAL) continue;
    digests.push_back({keys_[i], show_part(*parts_[i].tensor), parts_[i].digest});
  }
  return digests;
}

void Parts::share_out_locals(bool are_equal) {
  for (const Part& part : parts_) {
    if (part.spread() != SK_SPREAD_LOCAL) continue;
    if (part.replica == 0) {
      part.spread() = SK_SPREAD_SHARDED;
    } else if (!are_equal) {
      part.spread() = SK_SPREAD_PRIVATE;
    }
  }
  parts_.clear();
  for (Object& object : state_) {
    if (object.has(SK_OBJECT_SPLIT)) object = object.only({SK_SPREAD_SHARDED, SK_SPREAD_PRIVATE});
  }
}

}  // namespace shardkeep
