#pragma once

#include "device/driver.h"

namespace shardkeep {

// Passed by value, so that nothing has to outlive a launch that is still queued.
struct SampleArguments {
  std::uint64_t* digest;
  std::uint64_t count;
  DeviceSpan spans[kSpansPerSample];
};
static_assert(sizeof(SampleArguments) <= 4096);

}  // namespace shardkeep
