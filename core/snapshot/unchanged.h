// Frozen files that are not copied, since their tensors have the checksum of an earlier file.
//
// A snapshot that exceeds the pool holds the trainer for as long as the disk takes, be it only to
// compare. Hashing the tensors where they are takes less than a copy.
#pragma once

#include <functional>
#include <vector>

#include "format/data_files.h"
#include "snapshot/data_output.h"
#include "snapshot/pool.h"

namespace shardkeep {

// Before the copy: gives those files their `known_checksum`, and puts them last, if the files
// exceed the pool.
void find_unchanged(std::vector<DataFile>& files, const DataOutput& output, Pool& pool,
                    const std::function<void()>& attend);

// After it, while the trainer runs: reuses the earlier file if that is whole. Otherwise it writes
// the file from where the tensors were, and throws unless they still had that checksum.
void deliver_unchanged(const DataFile& file, DataOutput& output,
                       const std::function<void()>& on_progress);

}  // namespace shardkeep
