#include "elementwise.h"

namespace shardkeep::nccl {
namespace {

constexpr int kBlocks = 1024;
constexpr int kThreads = 256;

__global__ void apply_to_all(Elementwise operation) {
  for (std::int64_t at = blockIdx.x * kThreads + threadIdx.x; at < operation.count;
       at += kBlocks * kThreads) {
    operation.apply(at);
  }
}

}  // namespace

cudaError_t launch(const Elementwise& operation, cudaStream_t stream) {
  apply_to_all<<<kBlocks, kThreads, 0, stream>>>(operation);
  return cudaGetLastError();
}

}  // namespace shardkeep::nccl
