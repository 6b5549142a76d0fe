// One rank's part in writing a checkpoint that is one file.
#pragma once

#include "ops/rounds/rounds.h"
#include "ops/save/save_rounds.h"

namespace shardkeep {

// A round, which gives each of this rank's data files a place in the staged bundle. Returns their
// records, without checksums.
WrittenFiles share_bundle(Rounds& rounds, const FileSet& staging, std::vector<DataFile>& files);

}  // namespace shardkeep
