// Another rank's files, for a rank that cannot see them. It has one operation of at most a block
// under way at a time, which bounds the memory on both sides.
#pragma once

#include <memory>

#include "agent/agent.h"
#include "io/files.h"

namespace shardkeep {

// It neither renames nor locks. For one thread at a time, and for as long as
// the request lasts: once that has failed, so does every operation. An `interruptible` one is for
// the trainer's thread.
std::unique_ptr<Files> make_remote_files(std::shared_ptr<Agent> agent, RequestPointer request,
                                         int holder, bool interruptible);

}  // namespace shardkeep
