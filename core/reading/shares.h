// Dealing out the files of a checkpoint to the ranks that verify it.
#pragma once

#include <vector>

#include "format/manifest.h"

namespace shardkeep {

// The share of each file. One that a rank of `writers` wrote goes to a share at the same place
// among `shares`, whose rank is the likeliest to read it, unless that would leave the shares
// uneven.
std::vector<int> deal_files(const std::vector<FileRecord>& files, int writers, int shares);

}  // namespace shardkeep
