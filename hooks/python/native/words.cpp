// Reads many scattered words, for _compat/words.py. Nearly each misses the cache and the TLB, so
// they are fetched well ahead, which is harmless even where the memory is gone.
#include <cstdint>
#include <span>

#include "shardkeep/types.h"

namespace {

constexpr std::size_t kAhead = 64;

struct Word {
  const std::byte* address;
  std::uint64_t value;
};

}  // namespace

// Reads nothing after the first that differs. `shift` is added to each address.
extern "C" SK_EXPORT int shardkeep_are_unchanged(const Word* first, std::size_t count,
                                                 std::ptrdiff_t shift) {
  const std::span words(first, count);
  for (std::size_t i = 0; i < count; ++i) {
    if (i + kAhead < count) __builtin_prefetch(words[i + kAhead].address + shift, 0, 2);
    if (*reinterpret_cast<const std::uint64_t*>(words[i].address + shift) != words[i].value) {
      return 0;
    }
  }
  return 1;
}

extern "C" SK_EXPORT std::uint64_t shardkeep_sum(const std::uint32_t* const* first,
                                                 std::size_t count) {
  std::uint64_t sum = 0;
  const std::span numbers(first, count);
  for (std::size_t i = 0; i < count; ++i) {
    if (i + kAhead < count) __builtin_prefetch(numbers[i + kAhead], 0, 2);
    sum += *numbers[i];
  }
  return sum;
}
