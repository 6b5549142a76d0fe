#include "base/xxh3_avx2.h"

// The default is too near for the small pages of a mapped file.
#define XXH_PREFETCH_DIST 4096
#define XXH_INLINE_ALL
#include <xxhash.h>

namespace shardkeep {

void update_xxh3_with_avx2(void* state, const void* data, std::size_t bytes) {
  XXH3_64bits_update(static_cast<XXH3_state_t*>(state), data, bytes);
}

std::uint64_t xxh3_with_avx2(const void* data, std::size_t bytes) {
  return XXH3_64bits(data, bytes);
}

}  // namespace shardkeep
