// The memory that snapshots are copied into.
#pragma once

#include <cstddef>
#include <memory>

namespace shardkeep {

// One huge page.
inline constexpr std::size_t kBlockBytes = std::size_t{2} << 20;

// A whole number of aligned blocks, which a forked child does not get.
std::byte* map_blocks(std::size_t bytes);
void unmap_blocks(std::byte* blocks, std::size_t bytes);
// Gives a block's pages the address of another, and leaves nothing at its own.
void move_block(std::byte* from, std::byte* to);

// Owns memory of any size, which is mapped in that way if it is large enough. It is not zeroed.
using Blocks = std::shared_ptr<std::byte[]>;
Blocks make_blocks(std::size_t bytes);

// A memcpy whose result will not be read soon, so its cache lines need not be fetched or kept.
void copy_past_cache(std::byte* to, const std::byte* from, std::size_t bytes);

// A memcpy from memory that may have been freed or unmapped since. False if it could not be read.
bool copy_if_mapped(std::byte* to, const std::byte* from, std::size_t bytes);

}  // namespace shardkeep
