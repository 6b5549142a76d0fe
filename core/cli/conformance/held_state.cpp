#include "cli/conformance/held_state.h"

#include <algorithm>

namespace shardkeep::conformance {
namespace {

Bytes read_bytes(StrictMemory& memory, const sk_span& span, const std::string& use) {
  const Numbers numbers = memory.read(span, use);
  const auto bytes = std::as_bytes(std::span(numbers));
  return {bytes.begin(), bytes.end()};
}

void write_bytes(StrictMemory& memory, const sk_span& span, std::span<const std::byte> bytes) {
  Numbers numbers(span.count);
  std::ranges::copy(bytes, std::as_writable_bytes(std::span(numbers)).begin());
  memory.write(span, numbers, "a span that a load fills");
}

}  // namespace

std::vector<Bytes> read_own_state(const ShardedRank& self) {
  std::vector<Bytes> state;
  for (const OwnState::Part& part : self.sharding.state().parts()) {
    if (part.span.buffer != 0) {
      state.push_back(read_bytes(self.memory, part.span, "its state " + part.key));
    } else {
      const auto* data = static_cast<const std::byte*>(part.place.data);
      state.emplace_back(data, data + part.span.count * find_dtype(part.place.dtype)->bytes);
    }
  }
  return state;
}

HeldState::HeldState(const ShardedRank& self, const ToyModel& toy)
    : model(SK_KIND_MODEL, self.sharding.type()), own(SK_KIND_OTHER, self.sharding.type()) {
  for (std::size_t p = 0; p < toy.parameters.size(); ++p) {
    const ToyParameter& parameter = toy.parameters[p];
    const sk_placement& placement = self.sharding.placements()[p];
    model.add_masters(parameter.name, parameter.shape, placement).frozen = !parameter.trainable;
    std::ranges::copy(read_bytes(self.memory, placement.masters, "the master of " + parameter.name),
                      model.run(p, placement.flat_begin, placement.masters.count).begin());
  }
  const std::vector<Bytes> state = read_own_state(self);
  for (std::size_t i = 0; i < state.size(); ++i) {
    const OwnState::Part& part = self.sharding.state().parts()[i];
    const char* dtype = part.span.buffer != 0 ? "F32" : part.place.dtype.c_str();
    Tensor& tensor = own.add_flat(part.key, dtype, part.shape, {part.flat_begin, part.span.count});
    tensor.replicas_differ = part.differs;
    tensor.finds_replicas = !part.differs;
    tensor.replica = part.differs ? part.replica : 0;
    std::ranges::copy(state[i], own.run(i, part.flat_begin, part.span.count).begin());
  }
}

void HeldState::put_back(const ShardedRank& self) {
  const std::vector<sk_placement>& placements = self.sharding.placements();
  for (std::size_t p = 0; p < placements.size(); ++p) {
    const sk_span& masters = placements[p].masters;
    write_bytes(self.memory, masters, model.run(p, placements[p].flat_begin, masters.count));
  }
  const std::vector<OwnState::Part>& parts = self.sharding.state().parts();
  for (std::size_t i = 0; i < parts.size(); ++i) {
    const std::span<std::byte> bytes = own.run(i, parts[i].flat_begin, parts[i].span.count);
    if (parts[i].span.buffer != 0) {
      write_bytes(self.memory, parts[i].span, bytes);
    } else {
      std::ranges::copy(bytes, static_cast<std::byte*>(parts[i].place.data));
    }
  }
}

}  // namespace shardkeep::conformance
