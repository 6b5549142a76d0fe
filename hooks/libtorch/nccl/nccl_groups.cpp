#include "shardkeep/libtorch/nccl.hpp"

#if __has_include(<torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>)
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
using NcclGroup = c10d::ProcessGroupNCCL;
#else
#include <torch/csrc/distributed/c10d/nccl2/ProcessGroupNCCL.hpp>
using NcclGroup = c10d::nccl2::ProcessGroupNCCL;
#endif

namespace shardkeep {

World::MakeGroup nccl_groups(at::Device device) {
  return [device](const Store& store, int rank, int ranks) -> Group {
    Group group = c10::make_intrusive<NcclGroup>(store, rank, ranks);
    // The later class makes its communicator here.
    group->setBoundDeviceId(device);
    return group;
  };
}

}  // namespace shardkeep
