#pragma once

#include <optional>

#include "io/file_system.h"
#include "shardkeep/trainer.h"

namespace shardkeep {

// Before a further attempt's offers, to one that has had some. Throws if it cannot take them.
void begin_again(const sk_receiver& receiver);

// Reads a checkpoint, or the newest in a run's directory, with no keeper. It has no way to warn, so
// it fails where a load would pass over a damaged one.
void read_checkpoint(FileSystem& files, const Path& path, std::optional<int> rank,
                     const sk_receiver& receiver);

}  // namespace shardkeep
