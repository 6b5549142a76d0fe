#include "state/state.h"

#include <unordered_set>

#include "base/error.h"
#include "base/text.h"

namespace shardkeep {
namespace {

Object head_of(const Object& object) {
  return {.name = object.name,
          .kind = object.kind,
          .flags = object.flags,
          .distributed_type = object.distributed_type,
          .layout = object.layout,
          .names_hash = object.names_hash};
}

std::vector<Alias> aliases_of(const std::vector<Tensor>& tensors, const std::vector<Alias>& all) {
  if (all.empty()) return {};
  std::unordered_set<std::string_view> absent;
  for (const Alias& alias : all) absent.insert(alias.target);
  for (const Tensor& tensor : tensors) absent.erase(tensor.info.name);
  std::vector<Alias> kept;
  std::ranges::copy_if(all, std::back_inserter(kept),
                       [&](const Alias& one) { return !absent.contains(one.target); });
  return kept;
}

template <typename Entry>
std::vector<Entry> take_spreads(std::vector<Entry>& entries,
                                const std::set<std::uint32_t>& spreads) {
  std::vector<Entry> taken = std::exchange(entries, {});
  const auto is_left = [&](const Entry& one) { return !spreads.contains(one.spread); };
  for (Entry& one : taken) {
    if (is_left(one)) entries.push_back(std::move(one));
  }
  std::erase_if(taken, is_left);  // a move leaves the spread
  return taken;
}

}  // namespace

TensorInfo make_tensor_info(std::string name, std::string_view dtype, Shape shape,
                            std::uint32_t code) {
  const DType* known = find_dtype(dtype);
  if (known == nullptr) throw Error(code, "{} has the unknown dtype '{}'", name, dtype);
  if (shape.size() > kMaxDimensions) {
    throw Error(code, "{} has more than {} dimensions", name, kMaxDimensions);
  }
  if (known->packed > 1 && shape.empty()) {
    throw Error(code, "{} is a scalar, which safetensors cannot hold as {}", name, dtype);
  }
  std::int64_t room = kMaxElements;
  for (const std::int64_t size : shape) {
    if (size < 0 || size > room) {
      throw Error(code, "{} has the impossible shape {}", name, show_shape(shape));
    }
    if (size > 0) room /= size;
  }
  return {std::move(name), *known, std::move(shape)};
}

View View::packed(std::byte* data, Box box, std::int64_t element_bytes) {
  Shape strides = row_major_strides(box.sizes);
  return {data, std::move(box), std::move(strides), element_bytes};
}

std::vector<View> packed_views(std::byte* data, const Box& box, std::int64_t begin,
                               std::int64_t count, std::int64_t element_bytes) {
  std::vector<View> views;
  for (Box& cut : cut_flat_range(box, begin, count)) {
    data += views.emplace_back(View::packed(data, std::move(cut), element_bytes)).bytes();
  }
  return views;
}

View View::part(const Box& inner) const {
  std::int64_t skipped = 0;
  for (std::size_t d = 0; d < strides.size(); ++d) {
    skipped += (inner.offsets[d] - box.offsets[d]) * strides[d];
  }
  return {data + skipped * element_bytes, inner, strides, element_bytes, device};
}

bool View::is_packed() const {
  std::int64_t expected = 1;
  for (std::size_t d = strides.size(); d-- > 0;) {
    if (box.sizes[d] != 1 && strides[d] != expected) return false;
    expected *= box.sizes[d];
  }
  return true;
}

Object Object::only(const std::set<std::uint32_t>& spreads) const {
  Object part = head_of(*this);
  const auto is_wanted = [&](const auto& entry) { return spreads.contains(entry.spread); };
  part.tensors.reserve(std::ranges::count_if(tensors, is_wanted));
  std::ranges::copy_if(tensors, std::back_inserter(part.tensors), is_wanted);
  std::ranges::copy_if(values, std::back_inserter(part.values), is_wanted);
  part.aliases = aliases_of(part.tensors, aliases);
  return part;
}

Object Object::take(const std::set<std::uint32_t>& spreads) {
  Object part = head_of(*this);
  part.tensors = take_spreads(tensors, spreads);
  part.values = take_spreads(values, spreads);
  part.aliases = aliases_of(part.tensors, aliases);
  return part;
}

std::set<Device*> devices_of(const State& state) {
  std::set<Device*> devices;
  const Device* last = nullptr;
  for (const Object& object : state) {
    for (const Span& span : object.spans) {
      if (span.device != last) last = *devices.insert(span.device).first;
    }
    for (const Tensor& tensor : object.tensors) {
      for (const View& view : tensor.views) {
        if (view.device != last) last = *devices.insert(view.device).first;
      }
    }
  }
  devices.erase(nullptr);
  return devices;
}

std::string show_part(const Tensor& tensor) {
  const std::vector<View>& views = tensor.views;
  if (views.empty() || views[0].box == Box::whole(tensor.info.shape)) return tensor.info.name;
  return fmt::format("{} at {}", tensor.info.name, show_shape(views[0].box.offsets));
}

std::string_view object_of(std::string_view name) { return name.substr(0, name.find('/')); }

std::string_view key_of(std::string_view name) { return name.substr(name.find('/') + 1); }

}  // namespace shardkeep
