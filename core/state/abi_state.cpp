#include "state/abi_state.h"

#include <unordered_map>

#include "base/error.h"
#include "base/given.h"

namespace shardkeep {
namespace {

std::string checked_name(const char* name, const std::string& object) {
  if (name == nullptr || object_of(name) != object) {
    throw Error(SK_ERROR_CALL, "the name '{}' does not start with that of its object, '{}'",
                name != nullptr ? name : "", object);
  }
  return name;
}

std::uint32_t checked_spread(std::uint32_t spread, const char* name) {
  if (spread > SK_SPREAD_PRIVATE) throw Error(SK_ERROR_CALL, "{} has an unknown spread", name);
  return spread;
}

std::vector<View> flat_views(const sk_tensor& source, const TensorInfo& info) {
  const std::int64_t elements = element_count(info.shape);
  if (!contains(Box::whole({elements}), {{source.flat_begin}, {source.flat_count}})) {
    throw Error(SK_ERROR_CALL, "the flat range held of {} lies outside it", info.name);
  }
  return packed_views(static_cast<std::byte*>(source.data), Box::whole(info.shape),
                      source.flat_begin, source.flat_count, info.dtype.bytes);
}

std::vector<View> box_views(const sk_tensor& source, const TensorInfo& info) {
  if (source.ndim > 0 && (source.sizes == nullptr) != (source.offsets == nullptr)) {
    throw Error(SK_ERROR_CALL, "the box held of {} needs both offsets and sizes", info.name);
  }
  const auto shape_at = [&](const std::int64_t* first) {
    return Shape(first, first + source.ndim);
  };
  Box box = source.sizes != nullptr && source.offsets != nullptr
                ? Box{shape_at(source.offsets), shape_at(source.sizes)}
                : Box::whole(info.shape);
  if (std::ranges::count(box.sizes, 0) > 0) return {};
  for (std::size_t d = 0; d < info.shape.size(); ++d) {
    if (box.offsets[d] < 0 || box.sizes[d] < 0 || box.offsets[d] > info.shape[d] - box.sizes[d]) {
      throw Error(SK_ERROR_CALL, "the box held of {} lies outside it", info.name);
    }
  }
  Shape strides =
      source.strides != nullptr ? shape_at(source.strides) : row_major_strides(box.sizes);
  std::vector<View> views;
  views.push_back(
      {static_cast<std::byte*>(source.data), std::move(box), std::move(strides), info.dtype.bytes});
  return views;
}

Tensor tensor_from_abi(const sk_tensor& source, std::string name, bool is_split) {
  if (source.dtype == nullptr || (source.ndim > 0 && source.shape == nullptr)) {
    throw Error(SK_ERROR_CALL, "{} has no dtype or no shape", name);
  }
  Tensor tensor;
  tensor.info = make_tensor_info(std::move(name), source.dtype,
                                 Shape(source.shape, source.shape + source.ndim), SK_ERROR_CALL);
  tensor.spread = checked_spread(source.spread, source.name);
  tensor.frozen = (source.flags & SK_TENSOR_FROZEN) != 0;
  if (is_split && tensor.spread == SK_SPREAD_REPLICATED) tensor.spread = SK_SPREAD_SHARDED;
  const bool is_asked = (source.flags & SK_TENSOR_FIND_REPLICAS) != 0;
  tensor.replicas_differ =
      (source.flags & SK_TENSOR_REPLICAS_DIFFER) != 0 && tensor.spread == SK_SPREAD_SHARDED;
  tensor.finds_replicas =
      !tensor.replicas_differ && (is_split ? tensor.spread != SK_SPREAD_PRIVATE
                                           : is_asked && tensor.spread == SK_SPREAD_SHARDED);
  tensor.replica = tensor.finds_replicas ? 0 : source.replica;
  tensor.replicas = tensor.finds_replicas ? 1 : std::max(source.replicas, 1U);
  if ((source.flags & SK_TENSOR_FLAT) != 0) tensor.flat = {source.flat_begin, source.flat_count};
  tensor.views = tensor.flat ? flat_views(source, tensor.info) : box_views(source, tensor.info);

  std::int64_t held = 0;
  for (View& view : tensor.views) {
    held += view.bytes();
    view.device = Device::find(source.device);
    if (view.device != nullptr && std::any_of(view.strides.begin(), view.strides.end(),
                                              [](std::int64_t stride) { return stride < 0; })) {
      throw Error(SK_ERROR_CALL, "{} is on a GPU and has a negative stride", source.name);
    }
  }
  if (held > 0 && source.data == nullptr) throw Error(SK_ERROR_CALL, "{} has no data", source.name);
  if (held != tensor.info.bytes() && tensor.spread != SK_SPREAD_SHARDED) {
    throw Error(SK_ERROR_CALL, "{} is held in part but is not said to be sharded", source.name);
  }
  return tensor;
}

// This runs at every step, over thousands of them.
std::vector<Span> spans_from_abi(const sk_object& given) {
  std::vector<Span> spans;
  spans.reserve(given.span_count);
  std::uint32_t number = SK_HOST;
  Device* device = nullptr;
  for (std::uint64_t i = 0; i < given.span_count; ++i) {
    if (given.span_bytes[i] == 0) continue;
    if (given.span_devices != nullptr && given.span_devices[i] != number) {
      number = given.span_devices[i];
      device = Device::find(number);
    }
    spans.push_back(
        {static_cast<const std::byte*>(given.span_addresses[i]), given.span_bytes[i], device});
  }
  return spans;
}

sk_tensor info_to_abi(const TensorInfo& info) {
  auto tensor = make_sized<sk_tensor>();
  tensor.name = info.name.c_str();
  tensor.dtype = info.dtype.name.data();
  tensor.ndim = static_cast<std::uint32_t>(info.shape.size());
  tensor.shape = info.shape.data();
  return tensor;
}

}  // namespace

Object object_from_abi(const sk_object* source) {
  const sk_object given = read_given(source);
  if (given.name == nullptr || *given.name == '\0' || object_of(given.name) != given.name) {
    throw Error(SK_ERROR_CALL, "an object needs a name without a slash, not '{}'",
                given.name != nullptr ? given.name : "");
  }
  if (given.kind > SK_KIND_OPTIMIZER) {
    throw Error(SK_ERROR_CALL, "'{}' is of an unknown kind", given.name);
  }
  Object object{.name = given.name, .kind = given.kind, .flags = given.flags};
  if (given.distributed_type != nullptr) object.distributed_type = given.distributed_type;
  if (given.layout != nullptr) object.layout = given.layout;

  const bool is_split = object.has(SK_OBJECT_SPLIT);
  if (is_split) object.flags |= SK_OBJECT_SHARDED;
  std::unordered_map<std::string_view, bool> is_in_parts;
  const auto tensors = read_given_array(given.tensors, given.tensor_count);
  if (!tensors.empty()) is_in_parts.reserve(tensors.size());
  object.tensors.reserve(tensors.size());
  for (const sk_tensor& tensor : tensors) {
    std::string name = checked_name(tensor.name, object.name);
    const bool is_part =
        is_split || (tensor.alias_of == nullptr && tensor.spread == SK_SPREAD_SHARDED);
    const auto [first, is_new] = is_in_parts.emplace(tensor.name, is_part);
    if (!is_new && !(is_part && first->second))
      throw Error(SK_ERROR_CALL, "two tensors are {}", name);
    if (tensor.alias_of != nullptr) {
      object.aliases.push_back({std::move(name), checked_name(tensor.alias_of, object.name)});
    } else {
      object.tensors.push_back(tensor_from_abi(tensor, std::move(name), is_split));
      if (tensor.spread == SK_SPREAD_SHARDED) object.flags |= SK_OBJECT_SHARDED;
    }
  }
  for (const sk_value& value : read_given_array(given.values, given.value_count)) {
    const bool is_shared = is_split && value.spread == SK_SPREAD_REPLICATED;
    object.values.push_back(
        {checked_name(value.name, object.name), value.json != nullptr ? value.json : "null",
         checked_spread(is_shared ? std::uint32_t{SK_SPREAD_SHARDED} : value.spread, value.name)});
  }
  object.spans = spans_from_abi(given);
  object.version = given.version;
  object.writes = given.writes;
  object.kept_bytes = given.kept_bytes;
  object.names_hash = given.names_hash;
  return object;
}

sk_tensor tensor_to_abi(const Tensor& tensor) {
  sk_tensor result = info_to_abi(tensor.info);
  result.spread = tensor.spread;
  result.flags = tensor.frozen ? SK_TENSOR_FROZEN : 0;
  result.replica = tensor.replica;
  result.replicas = tensor.replicas;
  result.holders = tensor.holders;
  if (tensor.flat) {
    result.flags |= SK_TENSOR_FLAT;
    result.flat_begin = tensor.flat->begin;
    result.flat_count = tensor.flat->count;
  } else {
    static constexpr std::array<std::int64_t, kMaxDimensions> kZeros{};
    const bool empty = tensor.views.empty();
    result.offsets = empty ? kZeros.data() : tensor.views[0].box.offsets.data();
    result.sizes = empty ? kZeros.data() : tensor.views[0].box.sizes.data();
  }
  return result;
}

State ask_for_destinations(const sk_receiver& receiver, const Index& index,
                           const std::vector<ObjectInfo>& objects, const Origin& origin) {
  if (objects.empty()) return {};
  std::map<std::string_view, std::vector<sk_tensor>> tensors;
  std::map<std::string_view, std::vector<sk_value>> values;
  // Equal shapes get one address, so that a receiver need look at each only once.
  std::set<std::reference_wrapper<const Shape>, std::less<Shape>> shapes;
  for (const ObjectInfo& info : objects) tensors.try_emplace(info.name);
  for (const TensorInfo& info : index.tensors) {
    const auto of_object = tensors.find(object_of(info.name));
    if (of_object == tensors.end()) continue;
    of_object->second.push_back(info_to_abi(info));
    of_object->second.back().shape = shapes.insert(info.shape).first->get().data();
  }
  for (const Alias& alias : index.aliases) {
    sk_tensor& tensor = tensors[object_of(alias.name)].emplace_back(make_sized<sk_tensor>());
    tensor.name = alias.name.c_str();
    tensor.alias_of = alias.target.c_str();
  }
  for (const Value& source : index.values) {
    sk_value& value = values[object_of(source.name)].emplace_back(make_sized<sk_value>());
    value.name = source.name.c_str();
    value.json = source.json.c_str();
  }

  std::vector<sk_object> offered;
  for (const ObjectInfo& info : objects) {
    sk_object& object = offered.emplace_back(make_sized<sk_object>());
    object.name = info.name.c_str();
    object.kind = info.kind;
    object.distributed_type = info.distributed_type.c_str();
    object.flags = (info.per_rank ? SK_OBJECT_PER_RANK : 0) |
                   (info.bound_to_layout ? SK_OBJECT_BOUND_TO_LAYOUT : 0) |
                   (info.without_frozen ? SK_OBJECT_WITHOUT_FROZEN : 0);
    object.tensors = tensors[info.name].data();
    object.tensor_count = tensors[info.name].size();
    object.values = values[info.name].data();
    object.value_count = values[info.name].size();
  }
  auto contents = make_sized<sk_contents>();
  contents.step = origin.step;
  contents.ranks = static_cast<std::uint32_t>(origin.ranks);
  contents.source_rank = static_cast<std::uint32_t>(origin.source_rank);
  contents.id = origin.id.c_str();
  contents.objects = offered.data();
  contents.object_count = static_cast<std::uint32_t>(offered.size());

  sk_state destinations;
  throw_if_failed(receiver.prepare(receiver.context, &contents, &destinations));
  return std::move(destinations.objects);
}

void check_destination(const TensorInfo* offered, const Tensor& destination) {
  const TensorInfo& wanted = destination.info;
  if (!destination.views.empty() && destination.views[0].device != nullptr) {
    throw Error(SK_ERROR_CALL, "the receiver's {} is on a GPU, which only a load allows",
                wanted.name);
  }
  if (offered == nullptr || offered->dtype != wanted.dtype || offered->shape != wanted.shape) {
    throw Error(SK_ERROR_CALL, "the receiver's {} is not among the tensors offered", wanted.name);
  }
}

}  // namespace shardkeep
