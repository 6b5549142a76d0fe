#include "state/description.h"

#include <ATen/ops/empty.h>

#include "calls.h"
#include "shardkeep/abi.hpp"

namespace shardkeep::detail {
namespace {

at::Tensor view_of_box(at::Tensor local, const ShardBox& box) {
  while (local.dim() < std::ssize(box.sizes)) local = local.unsqueeze(0);
  for (std::int64_t d = 0; d < local.dim(); ++d) {
    local = local.narrow(d, box.local_offsets[d], box.sizes[d]);
  }
  return local;
}

}  // namespace

void Description::add(std::string name, Piece piece, std::uint32_t spread, bool frozen) {
  check_storable(name, piece.local);
  if (piece.shard) flags |= SK_OBJECT_SHARDED;
  if (piece.shard) spread = SK_SPREAD_SHARDED;
  // A tensor of its own, so that the memory stays even if the program gives the other new data.
  piece.local = piece.local.variable_data().resolve_conj().resolve_neg();
  if (!piece.shard || piece.shard->boxes.empty()) {
    tensors_.push_back({std::move(name), std::move(piece), spread, frozen});
    return;
  }
  for (const ShardBox& box : piece.shard->boxes) {
    const Shard shard{.shape = piece.shard->shape, .boxes = {box}};
    tensors_.push_back({name, {view_of_box(piece.local, box), shard}, spread, frozen});
  }
}

bool Description::is_first(const std::string& name, const at::Tensor& tensor) {
  const auto [first, is_new] = first_names_.emplace(tensor.unsafeGetTensorImpl(), name);
  if (first->second != name) aliases_[name] = first->second;
  return is_new;
}

void Description::add_value(std::string name, const Json& value, std::uint32_t spread) {
  values_.push_back({std::move(name), value.dump(), spread});
}

void Description::watch(const at::Tensor& memory) {
  watched_.push_back(memory);
  if (memory.is_cpu()) version_ += memory._version();
}

void Description::set_split() {
  flags = (flags | SK_OBJECT_SHARDED | SK_OBJECT_SPLIT) & ~SK_OBJECT_UNWRAPPED;
  distributed_type = "dtensor";  // whose strategy takes any boxes and flat ranges
}

void Description::send(sk_state* state) const {
  if (by_core) return by_core(state);
  std::vector<sk_tensor> tensors;
  for (const auto& [tensor_name, piece, spread, frozen] : tensors_) {
    sk_tensor& tensor = tensors.emplace_back(make_sized<sk_tensor>());
    tensor.flags = frozen ? SK_TENSOR_FROZEN : 0;
    tensor.name = tensor_name.c_str();
    tensor.dtype = dtype_name(piece.local.scalar_type(), tensor_name);
    tensor.spread = spread;
    tensor.ndim = static_cast<std::uint32_t>(piece.shape().size());
    tensor.shape = piece.shape().data();
    tensor.strides = piece.local.strides().data();
    tensor.data = piece.local.data_ptr();
    tensor.device = device_number(piece.local);
    if (!piece.shard) continue;
    if (piece.is_declared()) {
      tensor.flags |= SK_TENSOR_FIND_REPLICAS;
      tensor.offsets = piece.shard->boxes[0].offsets.data();
      tensor.sizes = piece.shard->boxes[0].sizes.data();
      continue;
    }
    tensor.replica = piece.shard->replica;
    tensor.replicas = piece.shard->replicas;
    if (tensor.replicas > 1) {
      tensor.flags |=
          piece.shard->replicas_differ ? SK_TENSOR_REPLICAS_DIFFER : SK_TENSOR_FIND_REPLICAS;
    }
    if (piece.has_owners() && !piece.is_elsewhere()) continue;
    tensor.flags |= SK_TENSOR_FLAT;
    tensor.flat_begin = piece.shard->begin;
    tensor.flat_count = piece.local.numel();
  }
  for (const auto& [alias, target] : aliases_) {
    sk_tensor& tensor = tensors.emplace_back(make_sized<sk_tensor>());
    tensor.name = alias.c_str();
    tensor.alias_of = target.c_str();
  }
  std::vector<sk_value> values;
  values.reserve(values_.size());
  for (const Value& value : values_) {
    values.push_back({sizeof(sk_value), value.spread, value.name.c_str(), value.json.c_str()});
  }
  std::vector<const void*> addresses;
  std::vector<std::uint64_t> sizes;
  std::vector<std::uint32_t> devices;
  for (const at::Tensor& tensor : watched_) {
    devices.push_back(device_number(tensor));
    addresses.push_back(tensor.const_data_ptr());
    // The memory between a view's elements is another tensor's.
    const bool is_dense = tensor.is_non_overlapping_and_dense();
    sizes.push_back(is_dense ? tensor.nbytes() : tensor.element_size());
  }

  auto object = make_sized<sk_object>();
  object.kind = kind;
  object.name = name.c_str();
  object.distributed_type = distributed_type.c_str();
  object.flags = flags;
  object.tensors = tensors.data();
  object.tensor_count = tensors.size();
  object.values = values.data();
  object.value_count = values.size();
  object.span_addresses = addresses.data();
  object.span_bytes = sizes.data();
  object.span_count = sizes.size();
  object.span_devices = devices.data();
  object.version = version_;
  object.kept_bytes = kept_bytes;
  check(sk_state_add(state, &object));
}

at::Tensor Stored::allocate(const at::Tensor& beside) const {
  return at::empty(shape, at::dtype(dtype).device(beside.defined() ? beside.device() : at::kCPU));
}

bool Stored::fits(const at::Tensor& tensor) const {
  return tensor.defined() && tensor.scalar_type() == dtype && tensor.sizes() == shape;
}

Offer::Offer(const sk_object& source, std::uint32_t source_rank)
    : source(source),
      name(source.name),
      kind(source.kind),
      flags(source.flags),
      source_rank(source_rank) {
  for (const sk_tensor& one : read_sized_array(source.tensors, source.tensor_count)) {
    if (one.alias_of != nullptr) {
      aliases[one.name] = one.alias_of;
    } else {
      tensors[one.name] = {dtype_named(one.dtype), {one.shape, one.shape + one.ndim}};
    }
  }
  for (const sk_value& one : read_sized_array(source.values, source.value_count)) {
    values[one.name] = Json::parse(one.json);
  }
}

const Stored* Offer::find(const std::string& tensor) const {
  const auto alias = aliases.find(tensor);
  const auto found = tensors.find(alias == aliases.end() ? tensor : alias->second);
  return found == tensors.end() ? nullptr : &found->second;
}

const Stored& Offer::tensor(const std::string& tensor) const {
  if (const Stored* stored = find(tensor)) return *stored;
  throw Error("the checkpoint has no tensor " + tensor + " for this rank", SK_ERROR_MISMATCH);
}

const Json& Offer::value(const std::string& value) const {
  if (values.contains(value)) return values.at(value);
  throw Error("the checkpoint has no state " + value + " for this rank", SK_ERROR_MISMATCH);
}

}  // namespace shardkeep::detail
