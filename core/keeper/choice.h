// Choosing, for all ranks, the checkpoint to load, and from whose files each rank reads it.
#pragma once

#include <memory>
#include <optional>

#include "keeper/conversation.h"
#include "keeper/job.h"
#include "store/checkpoint.h"

namespace shardkeep {

struct Choice {
  std::unique_ptr<FileServer> server;  // on the rank that the others read through
  std::unique_ptr<FileSystem> remote;  // on a rank that sees no whole copy
  std::unique_ptr<Checkpoint> checkpoint;
};

// All ranks. The checkpoint is verified and open, or null if no path was given and there is none. A
// run's directory stands for its newest whole checkpoint on any host.
Choice choose_checkpoint(Job& job, Conversation& talk, const std::optional<Path>& path);

}  // namespace shardkeep
