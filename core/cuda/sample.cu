// The kernel behind Driver::sample, for one block with a thread for each span.
#include "cuda/sample_arguments.h"
#include "cuda/sample_span.h"

extern "C" __global__ void sample(const shardkeep::SampleArguments arguments) {
  __shared__ unsigned long long total;
  if (threadIdx.x == 0) total = 0;
  __syncthreads();
  if (threadIdx.x < arguments.count) {
    const shardkeep::DeviceSpan span = arguments.spans[threadIdx.x];
    atomicAdd(&total, static_cast<unsigned long long>(shardkeep::sample_span(span, threadIdx.x)));
  }
  __syncthreads();
  if (threadIdx.x == 0) *arguments.digest = total;
}
