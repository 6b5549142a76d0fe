// What a rank offers, in saves and gathers alike, and the check that it was of one moment.
#pragma once

#include <map>
#include <vector>

#include "base/fields.h"
#include "strategy/strategy.h"
#include "trainer/progress.h"

namespace shardkeep {

// What one rank contributes of one object.
struct PlannedObject {
  const Object* object = nullptr;
  std::string strategy;
  std::vector<HeldPiece> pieces;
};

// Of an object's sharded state on one rank, since the mark.
struct Change {
  bool has_other_samples = false;
  std::int64_t writes = 0;

  auto operator<=>(const Change&) const = default;
  SHARDKEEP_FIELDS(has_other_samples, writes)
};
using Changes = std::map<std::string, Change>;

// For each object that this rank can tell of.
// `before_copy` was sampled from `copied`, whose memory is sampled again now; a difference throws.
Changes report_changes(const Mark& mark, const Samples& before_copy, const State& copied);

// Throws if an object changed on some ranks more than on others: its pieces would be a mixture.
void check_changes(const std::vector<Changes>& reports);

}  // namespace shardkeep
