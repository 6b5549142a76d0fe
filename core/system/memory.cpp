#include "system/memory.h"

#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "base/error.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace shardkeep {
namespace {

[[noreturn]] void fail_to_map() {
  throw Error(SK_ERROR_INTERNAL, "no memory for the snapshot; lower checkpoint.pool_mib");
}

#ifdef __x86_64__
[[gnu::target("avx2")]] void stream_with_avx2(std::byte* to, const std::byte* from,
                                              std::size_t bytes) {
  constexpr std::size_t kLine = 64;
  std::size_t done = std::min(bytes, -reinterpret_cast<std::uintptr_t>(to) % kLine);
  std::memcpy(to, from, done);
  for (; done + kLine <= bytes; done += kLine) {
    const auto* source = reinterpret_cast<const __m256i*>(from + done);
    auto* target = reinterpret_cast<__m256i*>(to + done);
    _mm256_stream_si256(target, _mm256_loadu_si256(source));
    _mm256_stream_si256(target + 1, _mm256_loadu_si256(source + 1));
  }
  _mm_sfence();
  std::memcpy(to + done, from + done, bytes - done);
}
#endif

}  // namespace

std::byte* map_blocks(std::size_t bytes) {
  void* mapped = ::mmap(nullptr, bytes + kBlockBytes, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) fail_to_map();
  const std::size_t before = -reinterpret_cast<std::uintptr_t>(mapped) % kBlockBytes;
  std::byte* blocks = static_cast<std::byte*>(mapped) + before;
  if (before > 0) ::munmap(mapped, before);
  ::munmap(blocks + bytes, kBlockBytes - before);
  ::madvise(blocks, bytes, MADV_HUGEPAGE);
  // After a DataLoader's fork, each page would be copied again on the next save's first write.
  ::madvise(blocks, bytes, MADV_DONTFORK);
  return blocks;
}

void unmap_blocks(std::byte* blocks, std::size_t bytes) { ::munmap(blocks, bytes); }

void move_block(std::byte* from, std::byte* to) {
  if (::mremap(from, kBlockBytes, kBlockBytes, MREMAP_MAYMOVE | MREMAP_FIXED, to) != to)
    fail_to_map();
}

Blocks make_blocks(std::size_t bytes) {
  if (bytes < kBlockBytes) return std::make_unique_for_overwrite<std::byte[]>(bytes);
  const auto page = static_cast<std::size_t>(::getpagesize());
  const std::size_t mapped = (bytes + page - 1) / page * page;
  return {map_blocks(mapped), [mapped](std::byte* blocks) { unmap_blocks(blocks, mapped); }};
}

// The C library does this only for copies that are larger than a block.
void copy_past_cache(std::byte* to, const std::byte* from, std::size_t bytes) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) return stream_with_avx2(to, from, bytes);
#endif
  std::memcpy(to, from, bytes);
}

bool copy_if_mapped(std::byte* to, const std::byte* from, std::size_t bytes) {
  const iovec target{to, bytes};
  const iovec source{const_cast<std::byte*>(from), bytes};
  return ::process_vm_readv(::getpid(), &target, 1, &source, 1, 0) == static_cast<ssize_t>(bytes);
}

}  // namespace shardkeep
