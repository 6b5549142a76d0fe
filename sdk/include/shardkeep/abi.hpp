// Reading the ABI's sized structs, which the other side may know in another length.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <vector>

namespace shardkeep {

// A zeroed struct with its size set.
template <typename T>
T make_sized() {
  T value{};
  value.struct_size = sizeof(T);
  return value;
}

// A copy in this side's length: fields that the other side lacks are zero.
template <typename T>
T read_sized(const T* source) {
  T value{};
  std::memcpy(&value, source, std::min<std::size_t>(source->struct_size, sizeof(T)));
  return value;
}

// Fills as much of the other side's struct as it has.
template <typename T>
void write_sized(T value, T* destination) {
  value.struct_size = destination->struct_size;
  std::memcpy(destination, &value, std::min<std::size_t>(value.struct_size, sizeof(T)));
}

template <typename T>
std::vector<T> read_sized_array(const T* first, std::uint64_t count) {
  std::vector<T> values;
  values.reserve(count);
  const auto* bytes = reinterpret_cast<const std::byte*>(first);
  for (std::uint64_t i = 0; i < count; ++i) {
    values.push_back(read_sized(reinterpret_cast<const T*>(bytes + i * first->struct_size)));
  }
  return values;
}

}  // namespace shardkeep
