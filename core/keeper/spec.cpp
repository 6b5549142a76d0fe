#include "keeper/spec.h"

#include <fmt/format.h>

#include "store/file_system.h"

namespace shardkeep {

NLOHMANN_JSON_SERIALIZE_ENUM(RequestKind, {{RequestKind::kSave, "save"},
                                           {RequestKind::kGather, "gather"},
                                           {RequestKind::kExport, "export"},
                                           {RequestKind::kLoad, "load"},
                                           {RequestKind::kRollCall, "roll call"}})

bool Spec::joins(const Spec& other) const {
  if (kind != other.kind || occasion != other.occasion) return false;
  // Loads always join, so that ranks that ask for different things hear of it.
  if (kind == RequestKind::kLoad) return true;
  const bool is_spelled_alike = !spelled_path.empty() && spelled_path == other.spelled_path;
  return (path == other.path || is_spelled_alike) && object == other.object &&
         patterns == other.patterns && drafts == other.drafts &&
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

std::string Spec::goal() const {
  if (kind == RequestKind::kLoad) return "call load, as all ranks must,";
  if (is_in_turn()) return fmt::format("come to the automatic save of step {}", step);
  return fmt::format(
      "pass the save point at step {} (by a collective, a step, mark() or a call of its own)",
      step);
}

void to_json(Json& json, const Spec& spec) {
  json = {{"kind", spec.kind},
          {"path", spec.path},
          {"object", spec.object},
          {"patterns", spec.patterns},
          {"drafts", spec.drafts},
          {"least_number", spec.least_number},
          {"opener", spec.opener},
          {"loads", spec.position.loads},
          {"steps", spec.position.steps},
          {"step", spec.step},
          {"mark_index", spec.mark_index},
          {"at_explicit_mark", spec.at_explicit_mark},
          {"counts", spec.counts},
          {"sharded_objects", spec.sharded_objects},
          {"replicated", spec.replicated},
          {"lazy", spec.lazy},
          {"keep", spec.keep},
          {"spared", spec.spared},
          {"from_hook", spec.from_hook},
          {"repeats", spec.repeats},
          {"occasion", spec.occasion},
          {"spelled_path", spec.spelled_path}};
}

void from_json(const Json& json, Spec& spec) {
  spec = {json.at("kind"),
          json.at("path"),
          json.at("object"),
          json.at("patterns"),
          json.at("drafts"),
          json.at("least_number"),
          json.at("opener"),
          {json.at("loads"), json.at("steps")},
          json.at("step"),
          json.at("mark_index"),
          json.at("at_explicit_mark"),
          json.at("counts"),
          json.at("sharded_objects"),
          json.at("replicated"),
          json.at("lazy"),
          json.at("keep"),
          json.at("spared"),
          json.at("from_hook"),
          json.at("repeats"),
          json.at("occasion"),
          0,
          json.at("spelled_path")};
}

}  // namespace shardkeep
