#include "state/digest.h"

#include <algorithm>
#include <vector>

#include "base/checksum.h"
#include "base/text.h"
#include "state/copy.h"

namespace shardkeep {
namespace {

constexpr std::int64_t kScratchElements = 1 << 16;
constexpr std::uint64_t kSampleBytes = 32;

void add_field(Checksum& sum, std::string_view text) {
  const std::size_t size = text.size();
  sum.add(&size, sizeof size);
  sum.add(text);
}

void add_elements(Checksum& sum, const View& view) {
  if (view.is_packed()) return sum.add(view.data, static_cast<std::size_t>(view.bytes()));
  const std::int64_t volume = view.box.volume();
  std::vector<std::byte> scratch(std::min(volume, kScratchElements) * view.element_bytes);
  for (std::int64_t begin = 0; begin < volume; begin += kScratchElements) {
    const std::int64_t count = std::min(kScratchElements, volume - begin);
    read_elements(view, begin, count, scratch.data());
    sum.add(scratch.data(), static_cast<std::size_t>(count * view.element_bytes));
  }
}

}  // namespace

std::uint64_t digest(const Object& object) {
  Checksum sum;
  for (const Tensor& tensor : object.tensors) {
    add_field(sum, tensor.info.name);
    add_field(sum, tensor.info.dtype.name);
    add_field(sum, show_shape(tensor.info.shape));
    // Ranks that differ in this would cut their shares differently.
    add_field(sum, tensor.frozen ? "frozen" : "");
    for (const View& view : tensor.views) add_elements(sum, view);
  }
  for (const Alias& alias : object.aliases) {
    add_field(sum, alias.name);
    add_field(sum, alias.target);
  }
  for (const Value& value : object.values) {
    add_field(sum, value.name);
    add_field(sum, value.json);
  }
  return sum.value();
}

Samples take_samples(const State& state) {
  Samples samples;
  for (const Object& object : state) {
    if (object.spans.empty()) continue;
    Checksum sum;
    sum.add(&object.version, sizeof object.version);
    for (const Span& span : object.spans) {
      const std::uint64_t bytes = std::min(kSampleBytes, span.bytes);
      const std::uint64_t last = span.bytes - bytes;
      for (const std::uint64_t at : {std::uint64_t{0}, last / 2, last}) {
        sum.add(span.data + at, bytes);
      }
    }
    samples[object.name] = sum.value();
  }
  return samples;
}

}  // namespace shardkeep
