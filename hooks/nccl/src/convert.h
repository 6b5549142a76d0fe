#pragma once

#include <nccl.h>

#include <cstdint>

namespace shardkeep::nccl {

// Queues a copy from one floating type to another.
cudaError_t convert(void* to, ncclDataType_t to_type, const void* from, ncclDataType_t from_type,
                    std::int64_t count, cudaStream_t stream);

}  // namespace shardkeep::nccl
