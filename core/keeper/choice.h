// Choosing, for all ranks, the checkpoint to load.
#pragma once

#include <memory>
#include <optional>

#include "keeper/conversation.h"
#include "keeper/job.h"
#include "store/checkpoint.h"

namespace shardkeep {

// All ranks. Returns a checkpoint that is verified and open, or null if no path was given and there
// is none. A run's directory stands for its newest whole checkpoint.
std::unique_ptr<Checkpoint> choose_checkpoint(Job& job, Conversation& talk,
                                              const std::optional<Path>& path);

}  // namespace shardkeep
