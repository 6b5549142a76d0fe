// XXH3's inner loop for processors with AVX2, where it is twice as fast as the portable one.
#pragma once

#include <cstddef>
#include <cstdint>

namespace shardkeep {

// `state` is an XXH3_state_t.
void update_xxh3_with_avx2(void* state, const void* data, std::size_t bytes);
std::uint64_t xxh3_with_avx2(const void* data, std::size_t bytes);

}  // namespace shardkeep
