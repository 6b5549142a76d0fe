#pragma once

#include <optional>

#include "shardkeep/trainer.h"
#include "store/store.h"

namespace shardkeep {

// Before a further attempt's offers, to one that has had some. Throws if it cannot take them.
void begin_again(const sk_receiver& receiver);

// Reads a checkpoint, or the newest in a run's directory, with no keeper. It has no way to warn, so
// it fails where a load would pass over a damaged one.
void read_checkpoint(Store& store, const Path& path, std::optional<int> rank,
                     const sk_receiver& receiver);

}  // namespace shardkeep
