// Moving elements between strided tensors and row-major streams of bytes.
#pragma once

#include <cstddef>
#include <cstdint>

#include "state/state.h"

namespace shardkeep {

// Copies the elements that both views have.
void copy_shared(const View& from, const View& to);

// Packs `count` elements of the view, from `begin` on in row-major order.
void read_elements(const View& from, std::int64_t begin, std::int64_t count, std::byte* packed);

// The reverse: `packed` has such a range of `box`, and `to` gets the part that it has room for.
void write_elements(const std::byte* packed, const Box& box, std::int64_t begin, std::int64_t count,
                    const View& to);

}  // namespace shardkeep
