#include "state/digest.h"

#include <algorithm>
#include <array>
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

void add_some_elements(Checksum& sum, const View& view) {
  std::array<std::byte, kSampleBytes> sample{};
  const std::int64_t count = std::min(view.box.volume(), std::ssize(sample) / view.element_bytes);
  const std::int64_t last = view.box.volume() - count;
  for (const std::int64_t at : {std::int64_t{0}, last / 2, last}) {
    read_elements(view, at, count, sample.data());
    sum.add(sample.data(), sample.size());
  }
}

std::uint64_t digest_with(const Object& object, void (*add_view)(Checksum&, const View&)) {
  Checksum sum;
  for (const Tensor& tensor : object.tensors) {
    add_field(sum, tensor.info.name);
    add_field(sum, tensor.info.dtype.name);
    add_field(sum, show_shape(tensor.info.shape));
    // Ranks that differ in this would cut their shares differently.
    add_field(sum, tensor.frozen ? "frozen" : "");
    for (const View& view : tensor.views) add_view(sum, view);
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

}  // namespace

std::uint64_t digest(const Object& object) { return digest_with(object, add_elements); }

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

Samples sample_replicated(const State& state) {
  Samples samples;
  for (const Object& object : state) {
    samples[object.name] = digest_with(object.only({SK_SPREAD_REPLICATED}), add_some_elements);
  }
  return samples;
}

bool agree(const Samples& a, const Samples& b) {
  return std::all_of(a.begin(), a.end(), [&](const auto& sample) {
    const auto other = b.find(sample.first);
    return other == b.end() || other->second == sample.second;
  });
}

Writes count_writes(const State& state) {
  Writes writes;
  for (const Object& object : state) writes[object.name] = object.writes;
  return writes;
}

}  // namespace shardkeep
