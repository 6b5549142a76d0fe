#include "cli/sources/comparison.h"

#include <algorithm>
#include <cstring>
#include <span>

#include "cli/terminal/progress.h"
#include "export/export_plan.h"
#include "state/patterns.h"

namespace shardkeep {
namespace {

struct ComparedTensor {
  const TensorInfo* stored;
  bool may_be_absent = false;  // from the other side: a writer of safetensors may leave it out
};
using Comparands = std::map<std::string, ComparedTensor>;

Comparands by_name(const Index& index, const std::optional<std::string>& object,
                   const KeyPatterns& patterns) {
  const TensorsByName stored(index, SK_ERROR_DAMAGED);
  Comparands chosen;
  const auto add = [&](const std::string& name) {
    if (patterns.match(name) && (!object || object_of(name) == *object)) {
      chosen[name] = {stored.find(name)};
    }
  };
  for (const TensorInfo& info : index.tensors) add(info.name);
  for (const Alias& alias : index.aliases) add(alias.name);
  return chosen;
}

Comparands by_exported_key(Source& source, const std::optional<std::string>& named,
                           const Names& keys, Names& warnings) {
  const Index& index = source.index();
  const std::string object = source.choose_object(named);
  Comparands chosen;
  if (!keys.empty()) {
    for (const auto& [name, one] : by_name(index, object, KeyPatterns(keys))) {
      chosen[std::string(key_of(name))] = {one.stored, one.stored->name != name};
    }
    return chosen;
  }
  const TensorsByName stored(index, SK_ERROR_DAMAGED);
  const ExportPlan plan = plan_export(index, object);
  const ExportFolder& folder = plan.at(0);
  for (const ExportFolder& further : std::span(plan).subspan(1)) {
    warnings.push_back(fmt::format(
        "the adapter '{}' is not compared; export it, and compare its folder", further.name));
  }
  for (const ExportedTensor& one : folder.tensors) {
    chosen[one.info.name] = {one.source.is_stored() ? stored.find(one.source.info.name)
                                                    : &source.add_converted(one)};
  }
  for (const auto& [key, kept] : folder.ties) chosen[key] = {chosen.at(kept).stored, true};
  return chosen;
}

Names find_unpaired(const Comparands& these, const Comparands& others) {
  Names names;
  for (const auto& [name, one] : these) {
    if (!others.contains(name) && !one.may_be_absent) names.push_back(name);
  }
  return names;
}

bool can_be_measured(const TensorDifference& pair) {
  return pair.first->shape == pair.second->shape &&
         are_comparable(pair.first->dtype, pair.second->dtype);
}

// Reads two tensors side by side.
class PairReader {
 public:
  PairReader(Source& first, Source& second) : first_(first), second_(second) {}

  // Nothing if they have the same dtype and bytes, which is the quicker to find out.
  std::optional<Distance> measure(const TensorInfo& first, const TensorInfo& second) {
    const auto is_equal = [&](std::int64_t count) {
      return std::memcmp(olds_.data(), news_.data(), count * first.dtype.bytes) == 0;
    };
    if (first.dtype == second.dtype && all_runs(first, second, is_equal)) return std::nullopt;
    Distance distance(first.dtype, second.dtype);
    all_runs(first, second, [&](std::int64_t count) {
      distance.add(olds_.data(), news_.data(), count);
      return true;
    });
    return distance;
  }

 private:
  bool all_runs(const TensorInfo& first, const TensorInfo& second,
                const std::function<bool(std::int64_t count)>& visit) {
    const std::int64_t volume = element_count(first.shape);
    for (std::int64_t begin = 0; begin < volume; begin += kRunElements) {
      const std::int64_t count = std::min(kRunElements, volume - begin);
      first_.read(first, begin, count, olds_.data());
      second_.read(second, begin, count, news_.data());
      if (!visit(count)) return false;
    }
    return true;
  }

  Source& first_;
  Source& second_;
  std::vector<std::byte> olds_ = std::vector<std::byte>(kRunElements * sizeof(double));
  std::vector<std::byte> news_ = olds_;
};

std::vector<TensorDifference> keep_differing(Source& first, Source& second,
                                             const std::vector<TensorDifference>& pairs) {
  std::set<std::string> firsts;
  std::set<std::string> seconds;
  std::uint64_t bytes = 0;
  for (const TensorDifference& pair : pairs) {
    if (!can_be_measured(pair)) continue;
    firsts.insert(pair.first->name);
    seconds.insert(pair.second->name);
    bytes += pair.first->bytes() + pair.second->bytes();
  }
  first.open(firsts);
  second.open(seconds);
  const Progress progress("comparing", bytes);
  PairReader reader(first, second);
  std::vector<TensorDifference> differing;
  for (const TensorDifference& pair : pairs) {
    if (!can_be_measured(pair)) {
      differing.push_back(pair);
    } else if (const auto distance = reader.measure(*pair.first, *pair.second)) {
      if (distance->differing() == 0 && pair.first->dtype == pair.second->dtype) continue;
      differing.push_back({pair.name, pair.first, pair.second, distance});
    }
  }
  return differing;
}

// By key, since searching an ordered object for each would take quadratic time.
using JsonPairs = std::map<std::string_view, std::pair<const Json*, const Json*>>;

}  // namespace

Comparison::Comparison(Source& first, Source& second, const std::optional<std::string>& object,
                       const Names& keys) {
  Index both = first.index();
  both.merge(second.index(), false);
  const KeyPatterns patterns(keys);
  patterns.check_all_match(both, "either");
  const bool are_checkpoints = first.manifest() != nullptr && second.manifest() != nullptr;
  const auto choose = [&](Source& source) {
    if (!are_checkpoints) return by_exported_key(source, object, keys, warnings);
    const ObjectInfo* info =
        object ? source.manifest()->find_object(source.choose_object(object)) : nullptr;
    if (info != nullptr && (info->per_rank || info->bound_to_layout) && warnings.empty()) {
      warnings.push_back(
          fmt::format("what each rank has of '{}' is not compared; to look at it, use "
                      "shardkeep.read() with a rank",
                      info->name));
    }
    return by_name(source.index(), object, patterns);
  };
  const Comparands firsts = choose(first);
  const Comparands seconds = choose(second);
  only_in_first = find_unpaired(firsts, seconds);
  only_in_second = find_unpaired(seconds, firsts);
  std::vector<TensorDifference> pairs;
  for (const auto& [name, one] : firsts) {
    if (seconds.contains(name)) pairs.push_back({name, one.stored, seconds.at(name).stored});
  }
  compared = pairs.size();
  if (!keys.empty() && firsts.empty() && seconds.empty()) {
    throw Error(SK_ERROR_CALL,
                "the keys match no tensor of that object; `shardkeep inspect` lists its keys");
  }
  tensors = keep_differing(first, second, pairs);
  if (!are_checkpoints || !keys.empty()) return;
  compare_values(first.index(), second.index(), object);
  if (!object) compare_own_files(*first.manifest(), *second.manifest());
}

bool Comparison::is_same() const {
  return tensors.empty() && only_in_first.empty() && only_in_second.empty() && values.empty() &&
         ranks.empty();
}

void Comparison::compare_values(const Index& first, const Index& second,
                                const std::optional<std::string>& object) {
  std::map<std::string, std::pair<const Value*, const Value*>> pairs;
  for (const Value& value : first.values) pairs[value.name].first = &value;
  for (const Value& value : second.values) pairs[value.name].second = &value;
  for (const auto& [name, pair] : pairs) {
    const auto [old, now] = pair;
    // Such a key has a note about the object, and none of its state.
    const bool is_note = object_of(name) != name && key_of(name).starts_with('@');
    if (is_note || (object && object_of(name) != *object)) continue;
    if (old != nullptr && now != nullptr && old->json == now->json) continue;
    const Json before = old != nullptr ? parse_value(*old) : Json();
    const Json after = now != nullptr ? parse_value(*now) : Json();
    compare_json(name, old != nullptr ? &before : nullptr, now != nullptr ? &after : nullptr);
  }
}

void Comparison::compare_json(const std::string& name, const Json* first, const Json* second) {
  const bool are_there = first != nullptr && second != nullptr;
  if (are_there && first->contains("$tensor") && second->contains("$tensor") &&
      first->at("$tensor") == second->at("$tensor")) {
    return;  // Its other members tell how the tensor was laid out, which is no difference of state.
  }
  if (are_there && first->is_object() && second->is_object()) {
    JsonPairs members;
    for (auto one = first->begin(); one != first->end(); ++one) members[one.key()].first = &*one;
    for (auto one = second->begin(); one != second->end(); ++one) members[one.key()].second = &*one;
    for (const auto& [key, pair] : members) {
      compare_json(fmt::format("{}/{}", name, key), pair.first, pair.second);
    }
  } else if (are_there && first->is_array() && second->is_array() &&
             first->size() == second->size()) {
    for (std::size_t i = 0; i < first->size(); ++i) {
      compare_json(fmt::format("{}/{}", name, i), &(*first)[i], &(*second)[i]);
    }
  } else if (!are_there || first->dump() != second->dump()) {
    ValueDifference& difference = values.emplace_back(ValueDifference{name});
    if (first != nullptr) difference.first.emplace(*first);
    if (second != nullptr) difference.second.emplace(*second);
  }
}

// Equal state gives equal files.
void Comparison::compare_own_files(const Manifest& first, const Manifest& second) {
  if (first.ranks != second.ranks) {
    return warnings.push_back(fmt::format(
        "{} and {} ranks saved them, so per-rank state is not compared. No action is needed",
        first.ranks, second.ranks));
  }
  std::map<int, std::pair<std::multiset<std::string>, std::multiset<std::string>>> checksums;
  for (const FileRecord& file : first.files) {
    if (file.rank) checksums[*file.rank].first.insert(file.checksum);
  }
  for (const FileRecord& file : second.files) {
    if (file.rank) checksums[*file.rank].second.insert(file.checksum);
  }
  for (const auto& [rank, pair] : checksums) {
    if (pair.first != pair.second) ranks.push_back(rank);
  }
}

}  // namespace shardkeep
