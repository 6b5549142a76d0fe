#include "state/conversion.h"

#include <algorithm>

#include "base/error.h"
#include "state/copy.h"

namespace shardkeep {
namespace {

void require_possible(bool is_possible) {
  if (!is_possible) throw Error(SK_ERROR_DAMAGED, "an exported tensor has an impossible shape");
}

Shape read_counts(const Json& json) {
  Shape counts;
  for (const Json& one : json) counts.push_back(to_count(one, "an extent"));
  return counts;
}

void finish_view(Conversion& view, const Json& json) {
  const TensorInfo& whole = view.parts.at(0).info;
  view.info = make_tensor_info(whole.name, whole.dtype.name, read_counts(json.at("shape")),
                               SK_ERROR_DAMAGED);
  view.strides = read_counts(json.at("strides"));
  view.offset = to_count(json.at("offset"), "offset");
  const Shape& shape = view.info.shape;
  require_possible(view.strides.size() == shape.size() && view.info.bytes() <= whole.bytes());
  if (view.info.bytes() == 0) return;
  std::int64_t room = element_count(whole.shape) - 1 - view.offset;
  for (std::size_t d = 0; d < shape.size(); ++d) {
    require_possible(room >= 0 && (shape[d] == 1 || view.strides[d] <= room / (shape[d] - 1)));
    room -= (shape[d] - 1) * view.strides[d];
  }
  require_possible(room >= 0);
}

void finish_join(Conversion& joined, const Json& json) {
  require_possible(!joined.parts.empty());
  const TensorInfo& first = joined.parts[0].info;
  const auto along = static_cast<std::size_t>(to_count(json.at("dim"), "dim"));
  require_possible(along < first.shape.size());
  Shape shape = first.shape;
  shape[along] = 0;
  for (const Conversion& part : joined.parts) {
    require_possible(part.info.dtype == first.dtype && part.info.shape.size() == shape.size());
    Shape expected = shape;
    expected[along] = part.info.shape[along];
    require_possible(part.info.shape == expected && shape[along] <= kMaxElements);
    shape[along] += expected[along];
  }
  joined.joined_along = along;
  joined.info = make_tensor_info(first.name, first.dtype.name, shape, SK_ERROR_DAMAGED);
}

}  // namespace

std::vector<TensorInfo> Conversion::sources() const {
  if (is_stored()) return {info};
  std::vector<TensorInfo> all;
  for (const Conversion& part : parts) {
    for (TensorInfo& one : part.sources()) {
      if (std::ranges::find(all, one) == all.end()) all.push_back(std::move(one));
    }
  }
  return all;
}

std::optional<Conversion> read_conversion(
    const Json& json, const std::function<const TensorInfo*(const std::string&)>& find) {
  if (json.is_string()) {
    const TensorInfo* stored = find(json);
    return stored != nullptr ? std::optional(Conversion{*stored}) : std::nullopt;
  }
  Conversion conversion;
  const bool is_view = json.contains("view");
  for (const Json& given : is_view ? Json::array({json.at("view")}) : json.at("join")) {
    std::optional<Conversion> part = read_conversion(given, find);
    if (!part) return std::nullopt;
    conversion.parts.push_back(std::move(*part));
  }
  is_view ? finish_view(conversion, json) : finish_join(conversion, json);
  return conversion;
}

std::vector<std::byte> convert(const Conversion& conversion, std::int64_t element_bytes,
                               const ReadElements& read) {
  const Box box = Box::whole(conversion.info.shape);
  std::vector<std::byte> result(box.volume() * element_bytes);
  if (result.empty()) return result;
  if (conversion.is_stored()) {
    read(conversion.info, 0, box.volume(), result.data());
    return result;
  }
  const View whole = View::packed(result.data(), box, element_bytes);
  if (const std::optional<std::size_t> along = conversion.joined_along) {
    Box place = box;
    for (const Conversion& part : conversion.parts) {
      place.sizes = part.info.shape;
      std::vector<std::byte> elements = convert(part, element_bytes, read);
      copy_shared(View::packed(elements.data(), place, element_bytes), whole);
      place.offsets[*along] += place.sizes[*along];
    }
    return result;
  }
  const Conversion& viewed = conversion.parts[0];
  View view{nullptr, box, conversion.strides, element_bytes};
  std::vector<std::byte> elements;
  // One expert of hundreds needs only its own part of them.
  if (viewed.is_stored()) {
    elements.resize(extent_of(view));
    read(viewed.info, conversion.offset, std::ssize(elements) / element_bytes, elements.data());
    view.data = elements.data();
  } else {
    elements = convert(viewed, element_bytes, read);
    view.data = elements.data() + conversion.offset * element_bytes;
  }
  copy_shared(view, whole);
  return result;
}

}  // namespace shardkeep
