#include "base/checksum.h"

#include <fmt/format.h>

#include "base/xxh3_avx2.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace shardkeep {

struct Checksum::State {
  XXH3_state_t xxh3;
};

Checksum::Checksum() : state_(std::make_unique<State>()) { XXH3_64bits_reset(&state_->xxh3); }

Checksum::~Checksum() = default;

void Checksum::add(const void* data, std::size_t bytes) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) return update_xxh3_with_avx2(&state_->xxh3, data, bytes);
#endif
  XXH3_64bits_update(&state_->xxh3, data, bytes);
}

std::uint64_t Checksum::value() const { return XXH3_64bits_digest(&state_->xxh3); }

std::uint64_t hash_of(std::string_view bytes) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) return xxh3_with_avx2(bytes.data(), bytes.size());
#endif
  return XXH3_64bits(bytes.data(), bytes.size());
}

std::string Checksum::text() const { return fmt::format("xxh3:{:016x}", value()); }

}  // namespace shardkeep
