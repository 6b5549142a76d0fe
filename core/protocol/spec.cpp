#include "protocol/spec.h"

#include <fmt/format.h>

#include "io/file_system.h"

namespace shardkeep {

bool Spec::joins(const Spec& other) const {
  if (kind != other.kind || occasion != other.occasion) return false;
  // Loads always join, so that ranks that ask for different things hear of it.
  if (kind == RequestKind::kLoad) return true;
  const bool is_spelled_alike = !spelled_path.empty() && spelled_path == other.spelled_path;
  return (path == other.path || is_spelled_alike) && object == other.object &&
         patterns == other.patterns && drafts == other.drafts && is_bundle == other.is_bundle &&
         is_numbered() == other.is_numbered() && step == other.step &&
         position.loads == other.position.loads &&
         std::all_of(position.steps.begin(), position.steps.end(), [&](const auto& mine) {
           const auto theirs = other.position.steps.find(mine.first);
           return theirs == other.position.steps.end() || theirs->second == mine.second;
         });
}

std::string Spec::title() const {
  switch (kind) {
    case RequestKind::kSave:
      if (occasion == Occasion::kTrial) return "the trial checkpoint";
      return is_numbered() ? "the next checkpoint in " + path : Path(path).filename().string();
    case RequestKind::kGather:
      return fmt::format("state_dict('{}')", object);
    case RequestKind::kExport:
      return fmt::format("the export of '{}'", object);
    case RequestKind::kRollCall:
      return object;
    default:
      return "the load";
  }
}

std::string Spec::doing() const {
  if (kind == RequestKind::kGather) return fmt::format("gathering '{}'", object);
  if (kind == RequestKind::kExport) return fmt::format("exporting '{}'", object);
  return "saving " + (is_numbered() ? "a checkpoint" : title());
}

std::string Spec::goal() const {
  if (kind == RequestKind::kLoad) return "call load, as all ranks must,";
  if (is_in_turn()) return fmt::format("come to the automatic save of step {}", step);
  return fmt::format(
      "become ready for the call at step {} (by reaching a collective, an optimizer step or "
      "mark())",
      step);
}

Error refuse_lone_call(const std::vector<int>& others) {
  return {SK_ERROR_CALL,
          "{} went on without making this call, which on a GPU could deadlock the job, since "
          "control.gate is false. Make the call on all ranks, or set control.gate = true",
          list_ranks(others)};
}

}  // namespace shardkeep
