// Reading a data file whose ranges are not known ahead, and which is not verified whole.
#pragma once

#include "format/chunks.h"

namespace shardkeep {

// It verifies the chunks that each read touches. The last two must outlive it.
std::unique_ptr<InputFile> verify_reads(std::unique_ptr<InputFile> input, const FileRecord& file,
                                        const ChunkSums& sums);

}  // namespace shardkeep
