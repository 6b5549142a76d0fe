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

std::size_t extent_of(const View& view) {
  std::int64_t last = 0;
  for (std::size_t d = 0; d < view.strides.size(); ++d) {
    last += (view.box.sizes[d] - 1) * view.strides[d];
  }
  return view.box.volume() == 0 ? 0 : (last + 1) * view.element_bytes;
}

OnHost::OnHost(const View& given) : view_(given) {
  if (given.device == nullptr) return;
  memory_.resize(extent_of(given));
  given.device->read(memory_.data(), given.data, memory_.size());
  view_.data = memory_.data();
  view_.device = nullptr;
}

void fill_view(const View& to, const std::function<void(const View&)>& fill) {
  if (to.device == nullptr) return fill(to);
  if (!to.is_packed()) {
    // What lies between its elements goes back as it was.
    const OnHost copy(to);
    fill(copy.view());
    return to.device->write(to.data, copy.copied().size(),
                            [&](std::byte* run, std::size_t offset, std::size_t size) {
                              std::memcpy(run, copy.copied().data() + offset, size);
                            });
  }
  to.device->write(
      to.data, to.bytes(), [&](std::byte* run, std::int64_t offset, std::int64_t size) {
        const std::int64_t width = to.element_bytes;
        for (const View& part : packed_views(run, to.box, offset / width, size / width, width)) {
          fill(part);
        }
      });
}

void copy_shared(const View& from, const View& to) {
  const Box shared = intersect(from.box, to.box);
  if (shared.volume() == 0) return;
  if (from.device != nullptr) {
    const View source = from.part(shared);
    const View target = to.part(shared);
    if (target.device != nullptr || !source.is_packed() || !target.is_packed()) {
      return copy_shared(OnHost(source).view(), target);
    }
    return source.device->read(target.data, source.data, source.bytes());
  }
  if (to.device != nullptr) {
    return fill_view(to.part(shared), [&](const View& part) { copy_shared(from, part); });
  }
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
  for (const View& to : packed_views(packed, from.box, begin, count, from.element_bytes)) {
    copy_shared(from, to);
  }
}

void write_elements(const std::byte* packed, const Box& box, std::int64_t begin, std::int64_t count,
                    const View& to) {
  auto* const data = const_cast<std::byte*>(packed);
  for (const View& from : packed_views(data, box, begin, count, to.element_bytes)) {
    copy_shared(from, to);
  }
}

}  // namespace shardkeep
