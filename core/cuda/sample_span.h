// What the sample kernel computes for one span. The tests' stand-in for the driver shares it.
#pragma once

#include "device/driver.h"

#ifdef __CUDACC__
#define SHARDKEEP_ON_DEVICE __device__
#else
#define SHARDKEEP_ON_DEVICE
#endif

namespace shardkeep {

// FNV-1a, started from the span's place.
SHARDKEEP_ON_DEVICE inline std::uint64_t sample_span(const DeviceSpan& span, std::uint64_t place) {
  const std::uint64_t bytes = span.bytes < kSampleBytes ? span.bytes : kSampleBytes;
  std::uint64_t digest = 0xcbf29ce484222325ULL + (place << 8);
  for (std::uint64_t half = 0; half <= 2; ++half) {
    const std::byte* first = span.data + (span.bytes - bytes) * half / 2;
    for (std::uint64_t i = 0; i < bytes; ++i) {
      digest = (digest ^ static_cast<unsigned char>(first[i])) * 0x100000001b3ULL;
    }
  }
  return digest;
}

}  // namespace shardkeep
