#include "training/own_state.h"

#include <algorithm>
#include <set>

#include "base/checksum.h"
#include "base/json.h"
#include "shardkeep/abi.hpp"
#include "state/abi_state.h"
#include "training/layouts.h"

namespace shardkeep {
namespace {

[[noreturn]] void refuse_state(const std::string& name, const char* fault) {
  throw Error(SK_ERROR_PLUGIN, "its state '{}' {}; mend the plugin's list_state", name, fault);
}

CheckedLender::Place place_of(const sk_own_state& state, CheckedLender& lender) {
  if (state.span.buffer != 0)
    return lender.pin(state.span, fmt::format("its state '{}'", state.name));
  if (state.data == nullptr || state.dtype == nullptr || find_dtype(state.dtype) == nullptr ||
      state.span.count < 0) {
    refuse_state(state.name, "has neither a buffer, nor data with a dtype");
  }
  return {state.dtype, state.data};
}

}  // namespace

void OwnState::adopt(std::span<const sk_own_state> listed, const Units& units,
                     CheckedLender& lender) {
  std::set<std::string> keys;
  const auto add = [&](Part part) {
    if (!keys.insert(part.key).second) refuse_state(part.key, "is listed twice");
    if (part.span.count > 0) parts_.push_back(std::move(part));
  };
  for (const sk_own_state& state : listed) {
    if (state.name == nullptr || *state.name == '\0') refuse_state("", "has no name");
    if (state.unit < -1 || state.unit >= std::ssize(units.flats) || state.begin < 0) {
      refuse_state(state.name, "lies in no unit");
    }
    const bool differs = (state.flags & SK_OWN_STATE_DIFFERS) != 0;
    may_differ_ = may_differ_ || differs;
    const Part whole{state.name, {state.span.count}, 0, state.span, place_of(state, lender),
                     differs,    state.replica};
    if (state.unit < 0) {
      add(whole);
      continue;
    }
    for (const std::size_t i : units.flats[state.unit].parameters) {
      const PackedParameter& parameter = units.parameters[i];
      const auto [first, count] = part_in_run(parameter, state.begin, state.span.count);
      Part part = whole;
      part.key += "/" + parameter.name;
      part.shape = parameter.shape;
      part.flat_begin = state.begin + first - parameter.offset;
      part.span = {state.span.buffer, state.span.offset + first, count};
      if (auto* const data = static_cast<std::byte*>(whole.place.data)) {
        part.place.data = data + first * find_dtype(whole.place.dtype)->bytes;
      }
      add(std::move(part));
    }
  }
}

void OwnState::note_layout(const std::vector<sk_placement>& placements, int ranks) {
  Checksum sum;
  for (const sk_placement& one : placements) {
    if ((one.flags & SK_PLACEMENT_REPLICAS_DIFFER) == 0) continue;
    may_differ_ = true;
    sum.add_field(Shape{one.flat_begin, one.masters.count, one.replica});
  }
  for (const Part& one : parts_) {
    if (one.differs) sum.add_field(Shape{one.flat_begin, one.span.count, one.replica});
  }
  if (may_differ_ && ranks > 1) layout_ = fmt::format("{:016x}", sum.value());
}

Object OwnState::describe(const std::string& name, std::uint32_t parts) const {
  const std::int64_t steps = steps_;
  const bool is_steady = (parts & SK_PART_STEADY) != 0;
  Object object =
      to_object(name, is_steady && steps > 0, (parts & SK_PART_WATCH) != 0 && steps > 0);
  if (is_steady) object.values.push_back({name, Json{{"steps", steps}}.dump(), SK_SPREAD_SHARDED});
  return object;
}

Object OwnState::prepare_load(const sk_object& offered) {
  const std::string name = offered.name;
  offered_steps_ = 0;
  for (const sk_value& value : read_sized_array(offered.values, offered.value_count)) {
    if (value.name != name || offered.distributed_type != type_) continue;
    const Json stored = parse_json(value.json, SK_ERROR_DAMAGED);
    offered_steps_ =
        to_count(stored.contains("steps") ? stored["steps"] : Json(), "a strategy's steps");
  }
  return to_object(name, offered_steps_ > 0, false);
}

Object OwnState::to_object(const std::string& name, bool with_tensors, bool with_spans) const {
  auto head = make_sized<sk_object>();
  head.name = name.c_str();
  head.distributed_type = type_.c_str();
  head.layout = layout_.c_str();
  head.flags = SK_OBJECT_SHARDED;

  Names names;
  names.reserve(with_tensors ? parts_.size() : 0);
  std::vector<sk_tensor> tensors;
  for (const Part& part : with_tensors ? parts_ : std::span<const Part>()) {
    sk_tensor& tensor = tensors.emplace_back(make_sized<sk_tensor>());
    tensor.flags =
        SK_TENSOR_FLAT | (part.differs ? SK_TENSOR_REPLICAS_DIFFER : SK_TENSOR_FIND_REPLICAS);
    tensor.name = names.emplace_back(name + "/" + part.key).c_str();
    tensor.dtype = part.place.dtype.c_str();
    tensor.spread = SK_SPREAD_SHARDED;
    tensor.ndim = static_cast<std::uint32_t>(part.shape.size());
    tensor.shape = part.shape.data();
    tensor.flat_begin = part.flat_begin;
    tensor.flat_count = part.span.count;
    tensor.replica = part.replica;
    tensor.replicas = part.replica + 1;
    tensor.data = part.place.data;
    tensor.device = part.place.device;
  }
  head.tensors = tensors.data();
  head.tensor_count = tensors.size();

  Object object = object_from_abi(&head);
  for (const Part& part : with_spans ? parts_ : std::span<const Part>()) {
    const auto& [dtype, data, device] = part.place;
    const auto bytes = static_cast<std::uint64_t>(part.span.count * find_dtype(dtype)->bytes);
    object.spans.push_back({static_cast<const std::byte*>(data), bytes, Device::find(device)});
  }
  return object;
}

}  // namespace shardkeep
