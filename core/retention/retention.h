// Removing old checkpoints. It follows no symbolic link.
#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "store/store.h"

namespace shardkeep {

// A checkpoint stays if any rule keeps it. One that is known to be damaged takes no whole one's
// place. With all three counts 0, all stay.
struct Retention {
  // At least 1. The one just saved and `spared` count among them, and stay even if that is too
  // many.
  std::int64_t newest = 0;
  // Of those that have the metric. A tie goes to the earlier.
  std::int64_t best = 0;
  std::string metric;
  bool higher_is_better = false;
  // With N, the lowest step from kN to below (k+1)N, for each k from 1. It is kept for good, also
  // if a run that was set back later saves a lower one.
  std::int64_t every_steps = 0;
  Path spared;
  // The one before the newest stays too, since the store may not have the newest yet.
  bool keeps_previous = false;
  // Otherwise what others added to a checkpoint's directory stays, and so does the directory.
  bool takes_foreign_files = false;
};

// Applies to the numbered checkpoints beside `saved`, if that is one itself, and of those to the
// ones in its `ancestry`. `on_doubt` is called for any other, which stays. Each that goes is whole
// or absent at every moment. Tries each before it throws for one.
void prune(Store& store, Catalog& catalog, const Path& saved, const Ancestry& ancestry,
           const Retention& retention,
           const std::function<void(const Listing&)>& on_doubt = nullptr);

}  // namespace shardkeep
