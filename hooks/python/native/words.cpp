// Reads many scattered words, for _compat/words.py. Nearly each misses the cache and the TLB, so
// they are fetched well ahead, which is harmless even where the memory is gone.
#include <cstdint>
#include <span>

#include "shardkeep/trainer.h"

namespace {

constexpr std::size_t kAhead = 64;

struct Word {
  const std::byte* address;
  std::uint64_t value;
};

// Reads nothing after the first that differs. `shift` is added to each address.
bool are_unchanged(std::span<const Word> words, std::ptrdiff_t shift) {
  for (std::size_t i = 0; i < words.size(); ++i) {
    if (i + kAhead < words.size()) __builtin_prefetch(words[i + kAhead].address + shift, 0, 0);
    if (*reinterpret_cast<const std::uint64_t*>(words[i].address + shift) != words[i].value) {
      return false;
    }
  }
  return true;
}

using Counter = const std::uint32_t*;

std::uint64_t sum_of(std::span<const Counter> counters) {
  std::uint64_t sum = 0;
  for (std::size_t i = 0; i < counters.size(); ++i) {
    if (i + kAhead < counters.size()) __builtin_prefetch(counters[i + kAhead], 0, 0);
    sum += *counters[i];
  }
  return sum;
}

// As in _compat/words.py.
template <typename T>
struct Table {
  const T* first;
  std::size_t count;

  std::span<const T> items() const { return {first, count}; }
};

struct Recount {
  Table<Word> words;
  Table<Counter> of_shards;
  Table<Counter> of_wrappers;
  sk_object* object;
};

}  // namespace

// These are for shardkeep_direct, so each argument and result is one word.

extern "C" SK_EXPORT std::uint64_t shardkeep_are_unchanged(const Table<Word>* words,
                                                           std::ptrdiff_t shift) {
  return are_unchanged(words->items(), shift) ? 1 : 0;
}

extern "C" SK_EXPORT std::uint64_t shardkeep_sum(const Table<Counter>* counters) {
  return sum_of(counters->items());
}

// If the words are unchanged, brings the object's versions up to date.
extern "C" SK_EXPORT std::uint64_t shardkeep_recount(const Recount* task) {
  if (!are_unchanged(task->words.items(), 0)) return 0;
  task->object->writes = sum_of(task->of_wrappers.items());
  task->object->version = task->object->writes + sum_of(task->of_shards.items());
  return 1;
}
