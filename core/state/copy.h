// Moving elements between strided tensors and row-major streams of bytes. A view may be on a device
// that has done its work on it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

#include "state/state.h"

namespace shardkeep {

// A view on the host with the same elements: the given one, or a copy with its strides.
class OnHost {
 public:
  explicit OnHost(const View& given);
  OnHost(const OnHost&) = delete;
  OnHost& operator=(const OnHost&) = delete;

  const View& view() const { return view_; }
  // The bytes from the first element to the last, if it is a copy.
  const std::vector<std::byte>& copied() const { return memory_; }

 private:
  View view_;
  std::vector<std::byte> memory_;
};

// Has `fill` set every element, through views on the host.
void fill_view(const View& to, const std::function<void(const View& part)>& fill);

// How many bytes lie from a view's first element to the end of its last.
std::size_t extent_of(const View& view);

// Copies the elements that both views have.
void copy_shared(const View& from, const View& to);

// Packs `count` elements of the view, from `begin` on in row-major order.
void read_elements(const View& from, std::int64_t begin, std::int64_t count, std::byte* packed);

// The reverse: `packed` has such a range of `box`, and `to` gets the part that it has room for.
void write_elements(const std::byte* packed, const Box& box, std::int64_t begin, std::int64_t count,
                    const View& to);

}  // namespace shardkeep
