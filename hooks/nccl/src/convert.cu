#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "convert.h"

namespace shardkeep::nccl {
namespace {

constexpr int kBlocks = 1024;
constexpr int kThreads = 256;

__device__ float read(const void* from, ncclDataType_t type, std::int64_t at) {
  if (type == ncclFloat16) return __half2float(static_cast<const __half*>(from)[at]);
  if (type == ncclBfloat16) return __bfloat162float(static_cast<const __nv_bfloat16*>(from)[at]);
  if (type == ncclFloat64) return static_cast<float>(static_cast<const double*>(from)[at]);
  return static_cast<const float*>(from)[at];
}

// Through float, which is as wide as the narrower of any two of these.
__global__ void convert_all(void* to, ncclDataType_t to_type, const void* from,
                            ncclDataType_t from_type, std::int64_t count) {
  for (std::int64_t at = blockIdx.x * kThreads + threadIdx.x; at < count;
       at += kBlocks * kThreads) {
    const float value = read(from, from_type, at);
    if (to_type == ncclFloat16) static_cast<__half*>(to)[at] = __float2half(value);
    if (to_type == ncclBfloat16) static_cast<__nv_bfloat16*>(to)[at] = __float2bfloat16(value);
    if (to_type == ncclFloat32) static_cast<float*>(to)[at] = value;
    if (to_type == ncclFloat64) static_cast<double*>(to)[at] = value;
  }
}

}  // namespace

cudaError_t convert(void* to, ncclDataType_t to_type, const void* from, ncclDataType_t from_type,
                    std::int64_t count, cudaStream_t stream) {
  convert_all<<<kBlocks, kThreads, 0, stream>>>(to, to_type, from, from_type, count);
  return cudaGetLastError();
}

}  // namespace shardkeep::nccl
