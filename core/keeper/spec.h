#pragma once

#include <cstdint>
#include <string>

#include "base/json.h"
#include "keeper/progress.h"

namespace shardkeep {

enum class RequestKind { kSave, kGather, kExport, kLoad, kRollCall };

// What the first caller tells all ranks.
struct Spec {
  RequestKind kind = RequestKind::kSave;
  std::string path;
  std::string object;  // or a roll call's topic
  Names patterns;
  // A save whose callers write files of their own in it first.
  bool drafts = false;
  // If not negative, the path is the directory of a numbered save.
  std::int64_t least_number = -1;

  int opener = 0;
  Position position;
  std::int64_t step = 0;
  std::int64_t mark_index = 0;
  // The save point is an explicit mark, so a peer at that mark is ready.
  bool at_explicit_mark = false;
  Counts counts;
  Names sharded_objects;
  Samples replicated;  // the opener's view
  bool lazy = false;
  std::int64_t keep = 0;
  std::string spared;
  bool from_hook = false;
  // The request that the opener was read for before it came to this same call.
  std::uint64_t repeats = 0;

  bool depends_on_callers() const { return drafts || kind == RequestKind::kRollCall; }
  bool is_numbered() const { return least_number >= 0; }

  // Whether two ranks' calls ask for the same thing.
  bool joins(const Spec& other) const;
  // "checkpoint-400", "state_dict('model')", ...
  std::string title() const;
  // What a late rank has not done: "reach the save point at step 400".
  std::string goal() const;
};

void to_json(Json& json, const Spec& spec);
void from_json(const Json& json, Spec& spec);

}  // namespace shardkeep
