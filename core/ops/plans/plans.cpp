#include "ops/plans/plans.h"

#include <map>

namespace shardkeep {

Changes report_changes(const Mark& mark, const Samples& before_copy, const State& copied) {
  const Writes writes = count_writes(copied);
  const Samples marked = mark.samples.get();
  Changes report;
  for (const auto& [object, sample] : take_samples(copied)) {
    if (sample != before_copy.at(object)) {
      throw Error(SK_ERROR_RANKS,
                  "the sharded state of '{}' changed while it was being copied. Leave it alone on "
                  "all ranks until a barrier after the call, or with lazy snapshots the next step",
                  object);
    }
    const auto at_mark = marked.find(object);
    if (at_mark == marked.end()) continue;
    const auto added = static_cast<std::int64_t>(writes.at(object) - mark.writes.at(object));
    // The same code writes to more tensors on one stage than on another.
    const bool is_split = std::ranges::find(copied, object, &Object::name)->has(SK_OBJECT_SPLIT);
    report[object] = {at_mark->second != sample, is_split ? 0 : added};
  }
  return report;
}

void check_changes(const std::vector<Changes>& reports) {
  std::map<std::string, std::map<Change, std::vector<int>>> objects;
  for (int rank = 0; rank < std::ssize(reports); ++rank) {
    for (const auto& [object, change] : reports[rank]) objects[object][change].push_back(rank);
  }
  for (const auto& [object, changes] : objects) {
    if (changes.size() == 1) continue;
    const auto& [least, behind] = *changes.begin();
    throw Error(SK_ERROR_RANKS,
                "the sharded state of '{}' has changed since the last step on {} {} on {}, so its "
                "pieces would be a mixture. Make the change on all ranks, with a barrier after the "
                "call if it comes next; if all ranks did make it, call mark() on all after it",
                object, list_ranks(changes.rbegin()->second),
                least.has_other_samples ? "more often than" : "but not", list_ranks(behind));
  }
}

}  // namespace shardkeep
