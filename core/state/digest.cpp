#include "state/digest.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <unordered_set>
#include <utility>
#include <vector>

#include "base/checksum.h"
#include "state/batches.h"
#include "state/copy.h"

namespace shardkeep {
namespace {

constexpr std::int64_t kScratchElements = 1 << 16;
constexpr std::size_t kCachedBytes = 16 << 10;

void add_elements(Checksum& sum, const View& view) {
  if (view.device != nullptr && view.is_packed()) {
    return view.device->scan(view.data, view.bytes(),
                             [&](auto run) { sum.add(run.data(), run.size()); });
  }
  if (view.device != nullptr) return add_elements(sum, OnHost(view).view());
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
  if (view.device != nullptr) return;
  std::array<std::byte, kSampleBytes> sample{};
  const std::int64_t count = std::min(view.box.volume(), std::ssize(sample) / view.element_bytes);
  const std::int64_t last = view.box.volume() - count;
  const bool is_packed = view.is_packed();
  for (const std::int64_t at : {std::int64_t{0}, last / 2, last}) {
    if (is_packed && count > 0) {
      std::memcpy(sample.data(), view.data + at * view.element_bytes, count * view.element_bytes);
    } else {
      read_elements(view, at, count, sample.data());
    }
    sum.add(sample.data(), sample.size());
  }
}

// Of what has that spread, if one is given.
template <typename AddView>
std::uint64_t digest_with(const Object& object, std::optional<std::uint32_t> spread,
                          const AddView& add_view) {
  Checksum sum;
  std::unordered_set<std::string_view> left_out;  // with their aliases
  for (const Tensor& tensor : object.tensors) {
    if (tensor.spread != spread.value_or(tensor.spread)) {
      if (!object.aliases.empty()) left_out.insert(tensor.info.name);
      continue;
    }
    sum.add_field(tensor.info.name);
    sum.add_field(tensor.info.dtype.name);
    sum.add_field(tensor.info.shape);
    // Ranks that differ in this would cut their shares differently.
    sum.add_field(std::array{tensor.frozen});
    for (const View& view : tensor.views) add_view(sum, view);
  }
  for (const Alias& alias : object.aliases) {
    if (left_out.contains(alias.target)) continue;
    sum.add_field(alias.name);
    sum.add_field(alias.target);
  }
  for (const Value& value : object.values) {
    if (value.spread != spread.value_or(value.spread)) continue;
    sum.add_field(value.name);
    sum.add_field(value.json);
  }
  return sum.value();
}

// At its start, middle and end. The middle one is aligned, or it would lie across two cache lines.
std::array<const std::byte*, 3> runs_of(const Span& span) {
  const std::uint64_t last = span.bytes - std::min(span.bytes, kSampleBytes);
  return {span.data, span.data + last / 2 / kSampleBytes * kSampleBytes, span.data + last};
}

// Nearly every read misses the cache and the TLB, so each is begun well ahead.
std::uint64_t sample_on_host(const Object& object) {
  constexpr std::size_t kSpansAhead = 16;
  constexpr std::size_t kBatchBytes = 3 * kSampleBytes * 32;
  std::array<std::byte, kBatchBytes + 3 * kSampleBytes> batch;
  std::size_t filled = 0;
  Checksum sum;
  sum.add(&object.version, sizeof object.version);
  const std::vector<Span>& spans = object.spans;
  for (std::size_t i = 0; i < spans.size(); ++i) {
    if (spans[i].device != nullptr) continue;
    for (const std::byte* run : runs_of(spans[std::min(i + kSpansAhead, spans.size() - 1)])) {
      __builtin_prefetch(run, 0, 0);
    }
    if (spans[i].bytes < kSampleBytes) {
      std::memcpy(&batch[filled], spans[i].data, spans[i].bytes);
      filled += spans[i].bytes;
    } else {
      for (const std::byte* run : runs_of(spans[i])) {
        std::memcpy(&batch[filled], run, kSampleBytes);
        filled += kSampleBytes;
      }
    }
    if (filled >= kBatchBytes) sum.add(batch.data(), std::exchange(filled, 0));
  }
  sum.add(batch.data(), filled);
  return sum.value();
}

std::map<Device*, std::vector<DeviceSpan>> spans_by_device(const Object& object) {
  std::map<Device*, std::vector<DeviceSpan>> by_device;
  for (const auto& [data, size, device] : object.spans) {
    if (device == nullptr) continue;
    std::vector<DeviceSpan>& spans = by_device[device];
    if (spans.empty()) spans.reserve(object.spans.size());
    spans.push_back({data, size});
  }
  return by_device;
}

}  // namespace

void add_views(Checksum& sum, const std::vector<View>& views, const std::function<void()>& attend) {
  std::vector<const View*> all;
  all.reserve(views.size());
  for (const View& view : views) all.push_back(&view);
  BatchedReader reader(std::move(all));
  for (std::size_t i = 0; i < views.size(); ++i) {
    attend();
    add_elements(sum, reader.next());
  }
}

std::uint64_t digest(const Object& object, std::optional<std::uint32_t> spread,
                     const OnHashed& on_hashed) {
  std::vector<const View*> views;
  for (const Tensor& tensor : object.tensors) {
    if (tensor.spread != spread.value_or(tensor.spread)) continue;
    for (const View& view : tensor.views) views.push_back(&view);
  }
  BatchedReader reader(std::move(views));
  return digest_with(object, spread, [&](Checksum& sum, const View& given) {
    const View& view = reader.next();
    if (!on_hashed || given.device != nullptr || !view.is_packed()) return add_elements(sum, view);
    for (std::span<const std::byte> rest(view.data, view.bytes()); !rest.empty();) {
      const std::span run = rest.first(std::min(rest.size(), kCachedBytes));
      sum.add(run.data(), run.size());
      on_hashed(run);
      rest = rest.subspan(run.size());
    }
  });
}

std::vector<std::uint64_t> digest_each(const std::vector<const Tensor*>& tensors, bool in_full) {
  std::vector<std::vector<View>> read;
  for (const Tensor* tensor : tensors) {
    std::vector<View>& own = read.emplace_back();
    for (const View& view : tensor->views) {
      const std::int64_t volume = view.box.volume();
      const std::int64_t count =
          in_full ? volume : std::min<std::int64_t>(volume, kSampleBytes / view.element_bytes);
      for (const std::int64_t at :
           std::set{std::int64_t{0}, (volume - count) / 2, volume - count}) {
        for (const Box& box : cut_flat_range(view.box, at, count)) own.push_back(view.part(box));
      }
    }
  }
  std::vector<const View*> views;
  for (const std::vector<View>& own : read) {
    for (const View& view : own) views.push_back(&view);
  }
  BatchedReader reader(std::move(views));
  std::vector<std::uint64_t> digests;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    Checksum sum;
    sum.add_field(tensors[i]->info.name);
    sum.add_field(tensors[i]->info.dtype.name);
    sum.add_field(tensors[i]->info.shape);
    for (const View& view : read[i]) {
      sum.add_field(view.box.offsets);
      add_elements(sum, reader.next());
    }
    digests.push_back(sum.value());
  }
  return digests;
}

Sampling::Sampling(const State& state, const StreamOf& stream_of) {
  std::map<Device*, Driver::Stream> streams;
  for (const Object& object : state) {
    if (object.spans.empty()) continue;
    of_host_[object.name] = sample_on_host(object);
    for (const auto& [device, spans] : spans_by_device(object)) {
      if (!streams.contains(device)) {
        streams[device] = stream_of ? stream_of(*device) : device->driver().own_stream();
      }
      for (std::size_t at = 0; at < spans.size(); at += kSpansPerSample) {
        const std::span some(&spans[at], std::min(kSpansPerSample, spans.size() - at));
        of_devices_.emplace_back(object.name, device->sample(streams[device], some));
      }
    }
  }
  for (const auto& [device, stream] : streams) taken_.push_back(device->driver().record(stream));
}

Samples Sampling::get() const {
  wait_until_done(taken_, "the check for changed tensors");
  Samples samples = of_host_;
  for (const auto& [object, digest] : of_devices_) samples[object] = samples[object] * 31 + *digest;
  return samples;
}

Samples sample_replicated(const State& state) {
  Samples samples;
  State on_devices;
  for (const Object& object : state) {
    samples[object.name] = digest_with(object, SK_SPREAD_REPLICATED, add_some_elements);
    Object& sampled = on_devices.emplace_back(Object{.name = object.name});
    for (const Tensor& tensor : object.tensors) {
      for (const View& view : tensor.views) {
        if (view.device == nullptr || tensor.spread != SK_SPREAD_REPLICATED) continue;
        // What lies between the elements of a strided tensor may belong to another.
        const bool is_dense = extent_of(view) == static_cast<std::size_t>(view.bytes());
        sampled.spans.push_back(
            {view.data, std::uint64_t(is_dense ? view.bytes() : view.element_bytes), view.device});
      }
    }
  }
  for (const auto& [object, sample] : take_samples(on_devices)) samples[object] ^= sample;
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
