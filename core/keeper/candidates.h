// Finding the checkpoints that a load could take, on whichever hosts they are.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "keeper/conversation.h"
#include "keeper/job.h"

namespace shardkeep {

struct Candidate {
  std::string path;
  int lister = 0;      // the lowest rank that found it
  std::string damage;  // if set, the rest is unknown
  std::string id;
  std::string created;
  std::int64_t sequence = 0;
  std::string obstacle;  // why its hooks' files could not be put in place after a crash
};

// All ranks. In the order in which to try them. Throws if a path was given and there is none.
std::vector<Candidate> list_candidates(Job& job, Conversation& talk,
                                       const std::optional<Path>& path);

}  // namespace shardkeep
