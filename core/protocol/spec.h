#pragma once

#include <cstdint>
#include <string>

#include "base/error.h"
#include "base/text.h"
#include "protocol/counts.h"
#include "protocol/position.h"

namespace shardkeep {

enum class RequestKind { kSave, kGather, kExport, kLoad, kRollCall };

// Why a save is made. The last two only drain a copy in the local tier: one that an earlier job has
// left, or one that this job has failed to drain.
enum class Occasion { kCalled, kDue, kTrial, kLeftOver, kRetry };

// What the first caller tells all ranks.
struct Spec {
  RequestKind kind = RequestKind::kSave;
  std::string path;
  std::string object;  // or a roll call's topic, or the id of a left-over copy
  Names patterns;
  // A save whose callers write files of their own in it first.
  bool drafts = false;
  bool is_bundle = false;  // a save whose checkpoint is one file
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
  std::map<std::string, std::uint64_t> replicated;  // samples of the opener's view
  bool lazy = false;
  bool ends_job = false;
  std::int64_t keep = 0;
  std::string spared;
  bool from_hook = false;
  // The request that the opener was read for before it came to this same call.
  std::uint64_t repeats = 0;
  Occasion occasion = Occasion::kCalled;
  double least_timeout_seconds = 0;  // if longer than control.timeout
  std::string spelled_path;          // with no links resolved, since hosts may differ in those

  bool depends_on_callers() const { return drafts || kind == RequestKind::kRollCall; }
  // Whether all ranks call in their turn.
  bool is_in_turn() const { return occasion != Occasion::kCalled && occasion != Occasion::kRetry; }
  bool only_drains() const { return occasion >= Occasion::kLeftOver; }
  bool needs_all_callers() const { return kind == RequestKind::kLoad || is_in_turn(); }
  // Where a lone call would be refused, even a lazy one waits to hear who calls.
  bool returns_once_known() const { return lazy && !lacks_gate; }
  bool is_numbered() const { return least_number >= 0; }

  // Whether two ranks' calls ask for the same thing.
  bool joins(const Spec& other) const;
  // "checkpoint-400", "state_dict('model')", ...
  std::string title() const;
  std::string doing() const;  // the label of a progress bar
  // What a late rank has not done: "pass the save point at step 400".
  std::string goal() const;

  SHARDKEEP_FIELDS(kind, path, object, patterns, drafts, is_bundle, least_number, opener, position,
                   step, mark_index, at_explicit_mark, lacks_gate, counts, sharded_objects,
                   replicated, lazy, ends_job, keep, spared, from_hook, repeats, occasion,
                   least_timeout_seconds, spelled_path)
};

// For a request that `lacks_gate`, if these ranks did not call.
Error refuse_lone_call(const std::vector<int>& others);

}  // namespace shardkeep
