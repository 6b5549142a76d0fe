// The element types of safetensors.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace shardkeep {

struct DType {
  std::string_view name;  // ends in NUL
  std::int64_t bytes = 0;
  // Numbers in one element. A file header counts numbers along the last dimension.
  std::int64_t packed = 1;

  bool operator==(const DType&) const = default;
};

// Null for a name that safetensors does not have, or whose numbers do not fill whole bytes.
inline const DType* find_dtype(std::string_view name) {
  static constexpr std::array<DType, 20> kAll{{
      {"F32", 4},         {"BF16", 2},    {"F16", 2},     {"F64", 8},     {"C64", 8},
      {"I64", 8},         {"I32", 4},     {"I16", 2},     {"I8", 1},      {"U64", 8},
      {"U32", 4},         {"U16", 2},     {"U8", 1},      {"BOOL", 1},    {"F8_E4M3FNUZ", 1},
      {"F8_E5M2FNUZ", 1}, {"F8_E4M3", 1}, {"F8_E5M2", 1}, {"F8_E8M0", 1}, {"F4", 1, 2},
  }};
  for (const DType& dtype : kAll) {
    if (dtype.name == name) return &dtype;
  }
  return nullptr;
}

}  // namespace shardkeep
