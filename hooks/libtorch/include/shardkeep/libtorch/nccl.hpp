// For training on GPUs. Link Shardkeep::libtorch_nccl.
#pragma once

#include "shardkeep/libtorch/world.hpp"

namespace shardkeep {

// For World::from_environment(nccl_groups(device), device).
World::MakeGroup nccl_groups(at::Device device);

}  // namespace shardkeep
