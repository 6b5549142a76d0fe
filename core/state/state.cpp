#include "state/state.h"

#include "base/error.h"
#include "base/text.h"

namespace shardkeep {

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
  Object part{.name = name,
              .kind = kind,
              .flags = flags,
              .distributed_type = distributed_type,
              .layout = layout,
              .names_hash = names_hash};
  std::set<std::string_view> kept;
  for (const Tensor& tensor : tensors) {
    if (!spreads.contains(tensor.spread)) continue;
    part.tensors.push_back(tensor);
    kept.insert(tensor.info.name);
  }
  for (const Alias& alias : aliases) {
    if (kept.contains(alias.target)) part.aliases.push_back(alias);
  }
  for (const Value& value : values) {
    if (spreads.contains(value.spread)) part.values.push_back(value);
  }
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
      for (const View& view : tensor.views) devices.insert(view.device);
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
