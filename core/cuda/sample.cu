// The kernel behind Driver::sample, for one block with a thread for each span.
#include "cuda/sample_arguments.h"

extern "C" __global__ void sample(const shardkeep::SampleArguments arguments) {
  __shared__ unsigned long long total;
  if (threadIdx.x == 0) total = 0;
  __syncthreads();
  if (threadIdx.x < arguments.count) {
    const shardkeep::DeviceSpan span = arguments.spans[threadIdx.x];
    const std::uint64_t bytes =
        span.bytes < shardkeep::kSampleBytes ? span.bytes : shardkeep::kSampleBytes;
    // FNV-1a, started from the span's place.
    unsigned long long digest = 0xcbf29ce484222325ULL + (std::uint64_t{threadIdx.x} << 8);
    for (std::uint64_t half = 0; half <= 2; ++half) {
      const std::byte* first = span.data + (span.bytes - bytes) * half / 2;
      for (std::uint64_t i = 0; i < bytes; ++i) {
        digest = (digest ^ static_cast<unsigned char>(first[i])) * 0x100000001b3ULL;
      }
    }
    atomicAdd(&total, digest);
  }
  __syncthreads();
  if (threadIdx.x == 0) *arguments.digest = total;
}
