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

// Reads the run of the viewed elements that the destination's lie in, and halves one that is long.
void read_view(const Conversion& view, const View& destination, const ReadBox& read) {
  constexpr std::size_t kMostScratchBytes = 4 << 20;
  const Box& box = destination.box;
  const std::int64_t width = destination.element_bytes;
  View from{nullptr, box, view.strides, width};
  if (extent_of(from) > kMostScratchBytes) {
    std::size_t widest = 0;
    const auto step = [&](std::size_t d) { return box.sizes[d] > 1 ? view.strides[d] : 0; };
    for (std::size_t d = 0; d < box.sizes.size(); ++d) widest = step(d) > step(widest) ? d : widest;
    Box half = box;
    half.sizes[widest] /= 2;
    read_view(view, destination.part(half), read);
    half.offsets[widest] += half.sizes[widest];
    half.sizes[widest] = box.sizes[widest] - half.sizes[widest];
    return read_view(view, destination.part(half), read);
  }
  const Conversion& viewed = view.parts[0];
  const std::int64_t begin =
      std::inner_product(box.offsets.begin(), box.offsets.end(), view.strides.begin(), view.offset);
  std::vector<std::byte> run(extent_of(from));
  for (const View& part : packed_views(run.data(), Box::whole(viewed.info.shape), begin,
                                       std::ssize(run) / width, width)) {
    read_converted(viewed, part, read);
  }
  from.data = run.data();
  copy_shared(from, destination);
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

void read_converted(const Conversion& conversion, const View& destination, const ReadBox& read) {
  if (destination.box.volume() == 0) return;
  if (conversion.is_stored()) return read(conversion.info, destination);
  if (!conversion.joined_along) return read_view(conversion, destination, read);
  const std::size_t along = *conversion.joined_along;
  Box place = Box::whole(conversion.info.shape);
  for (const Conversion& part : conversion.parts) {
    place.sizes = part.info.shape;
    if (const Box shared = intersect(place, destination.box); shared.volume() > 0) {
      View own = destination.part(shared);
      own.box.offsets[along] -= place.offsets[along];
      read_converted(part, own, read);
    }
    place.offsets[along] += place.sizes[along];
  }
}

std::vector<std::byte> convert(const Conversion& conversion, std::int64_t element_bytes,
                               const ReadElements& read) {
  const Box box = Box::whole(conversion.info.shape);
  std::vector<std::byte> result(box.volume() * element_bytes);
  const auto read_box = [&](const TensorInfo& stored, const View& to) {
    const Shape strides = row_major_strides(stored.shape);
    const std::int64_t begin =
        std::inner_product(strides.begin(), strides.end(), to.box.offsets.begin(), std::int64_t{0});
    View from{nullptr, to.box, strides, element_bytes};
    if (from.is_packed() && to.is_packed()) return read(stored, begin, to.box.volume(), to.data);
    std::vector<std::byte> elements(extent_of(from));
    read(stored, begin, std::ssize(elements) / element_bytes, elements.data());
    from.data = elements.data();
    copy_shared(from, to);
  };
  read_converted(conversion, View::packed(result.data(), box, element_bytes), read_box);
  return result;
}

}  // namespace shardkeep
