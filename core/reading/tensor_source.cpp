#include "reading/tensor_source.h"

#include "state/copy.h"
#include "system/memory.h"

namespace shardkeep {
namespace {

// How far into `outer`, in row-major order, the element at `position` lies.
std::int64_t flat_position(const Box& outer, const Shape& position) {
  std::int64_t flat = 0;
  for (std::size_t d = 0; d < position.size(); ++d) {
    flat = flat * outer.sizes[d] + position[d] - outer.offsets[d];
  }
  return flat;
}

Shape last_element(const Box& box) {
  Shape last = box.offsets;
  for (std::size_t d = 0; d < last.size(); ++d) last[d] += box.sizes[d] - 1;
  return last;
}

}  // namespace

std::pair<std::uint64_t, std::uint64_t> range_of(const StoredPiece& piece, const Box& box) {
  const std::int64_t width = piece.dtype.bytes;
  return {piece.offset + flat_position(piece.box, box.offsets) * width,
          piece.offset + (flat_position(piece.box, last_element(box)) + 1) * width};
}

void read_piece(InputFile& file, const StoredPiece& piece, const View& destination) {
  const Box& stored = piece.box;
  const std::int64_t width = destination.element_bytes;
  const std::int64_t begin = flat_position(stored, destination.box.offsets);
  const std::int64_t end = flat_position(stored, last_element(destination.box)) + 1;
  const bool is_one_run = end - begin == destination.box.volume() && destination.is_packed();
  std::int64_t done = 0;
  const auto place = [&](std::span<const std::byte> run) {
    const std::int64_t count = std::ssize(run) / width;
    if (is_one_run) {
      copy_past_cache(destination.data + done * width, run.data(), run.size());
    } else {
      write_elements(run.data(), stored, begin + done, count, destination);
    }
    done += count;
  };
  file.scan(piece.offset + begin * width, (end - begin) * width, place);
}

}  // namespace shardkeep
