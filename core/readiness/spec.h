#pragma once

#include <cstdint>
#include <string>

#include "base/json.h"
#include "trainer/progress.h"

namespace shardkeep {

enum class RequestKind { kSave, kGather, kExport, kLoad, kRollCall };

// Why a save is made. For the last two, all ranks call in their turn.
enum class Occasion { kCalled, kDue, kTrial };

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
  // control.gate is off on a GPU, so a peer that has run on into a collective cannot be read.
  bool lacks_gate = false;
  Counts counts;
  Names sharded_objects;
  Samples replicated;  // the opener's view
  bool lazy = false;
  std::int64_t keep = 0;
  std::string spared;
  bool from_hook = false;
  // The request that the opener was read for before it came to this same call.
  std::uint64_t repeats = 0;
  Occasion occasion = Occasion::kCalled;
  double least_timeout_seconds = 0;  // for the opener to tell the coordinator
  std::string spelled_path;          // with no links resolved, since hosts may differ in those

  bool depends_on_callers() const { return drafts || kind == RequestKind::kRollCall; }
  bool is_in_turn() const { return occasion != Occasion::kCalled; }
  bool needs_all_callers() const { return kind == RequestKind::kLoad || is_in_turn(); }
  bool is_numbered() const { return least_number >= 0; }

  // Whether two ranks' calls ask for the same thing.
  bool joins(const Spec& other) const;
  // "checkpoint-400", "state_dict('model')", ...
  std::string title() const;
  // What a late rank has not done: "pass the save point at step 400".
  std::string goal() const;
};

// For a request that `lacks_gate`, if these ranks did not call.
Error refuse_lone_call(const std::vector<int>& others);

void to_json(Json& json, const Spec& spec);
void from_json(const Json& json, Spec& spec);

}  // namespace shardkeep
