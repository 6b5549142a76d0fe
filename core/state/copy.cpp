#include "state/copy.h"

#include <cstring>
#include <span>
#include <vector>

namespace shardkeep {
namespace {

struct Axis {
  std::int64_t size;
  std::int64_t from_step;  // in bytes
  std::int64_t to_step;
};

// A size known at compile time turns each memcpy into one load and one store.
template <std::size_t kBytes>
void copy_row(const std::byte* from, std::byte* to, const Axis& axis) {
  for (std::int64_t i = 0; i < axis.size; ++i) {
    std::memcpy(to + i * axis.to_step, from + i * axis.from_step, kBytes);
  }
}

void copy_runs(const std::byte* from, std::byte* to, std::span<const Axis> axes, std::int64_t run) {
  if (axes.empty()) {
    std::memcpy(to, from, static_cast<std::size_t>(run));
  } else if (axes.size() == 1 && run == 2) {
    copy_row<2>(from, to, axes[0]);
  } else if (axes.size() == 1 && run == 4) {
    copy_row<4>(from, to, axes[0]);
  } else {
    for (std::int64_t i = 0; i < axes[0].size; ++i) {
      copy_runs(from + i * axes[0].from_step, to + i * axes[0].to_step, axes.subspan(1), run);
    }
  }
}

}  // namespace

void copy_shared(const View& from, const View& to) {
  const Box shared = intersect(from.box, to.box);
  if (shared.volume() == 0) return;
  std::vector<Axis> axes;
  for (std::size_t d = 0; d < shared.sizes.size(); ++d) {
    if (shared.sizes[d] == 1) continue;
    axes.push_back(
        {shared.sizes[d], from.strides[d] * from.element_bytes, to.strides[d] * to.element_bytes});
  }
  // Inner axes that are contiguous on both sides make one run of bytes.
  std::int64_t run = from.element_bytes;
  while (!axes.empty() && axes.back().from_step == run && axes.back().to_step == run) {
    run *= axes.back().size;
    axes.pop_back();
  }
  copy_runs(from.part(shared).data, to.part(shared).data, axes, run);
}

void read_elements(const View& from, std::int64_t begin, std::int64_t count, std::byte* packed) {
  for (Box& box : cut_flat_range(from.box, begin, count)) {
    const View to = View::packed(packed, std::move(box), from.element_bytes);
    copy_shared(from, to);
    packed += to.bytes();
  }
}

void write_elements(const std::byte* packed, const Box& box, std::int64_t begin, std::int64_t count,
                    const View& to) {
  for (Box& cut : cut_flat_range(box, begin, count)) {
    const View from =
        View::packed(const_cast<std::byte*>(packed), std::move(cut), to.element_bytes);
    copy_shared(from, to);
    packed += from.bytes();
  }
}

}  // namespace shardkeep
