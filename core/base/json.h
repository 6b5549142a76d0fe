// Reading JSON and MessagePack that nobody vouches for. Time and memory grow in proportion to the
// input, up to the limits here.
#pragma once

#include <cstddef>
#include <cstdint>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

#include "base/error.h"

namespace shardkeep {

// Keeps the order of keys, and finds one by a linear search: long tables are arrays.
using Json = nlohmann::ordered_json;

// Sorts its keys, for the formats of others that have long objects.
using SortedJson = nlohmann::json;

// Copying and printing JSON recurse, so deeper input is refused before it is parsed.
inline constexpr int kMaxJsonDepth = 256;
// Two bytes of text can take 16 of memory, so a limit on bytes alone would allow too much.
inline constexpr std::size_t kMaxJsonValues = std::size_t{1} << 24;

// A message wraps JSON in a few levels of its own, and may carry that of several documents.
inline constexpr int kMaxPackedDepth = kMaxJsonDepth + 16;
inline constexpr std::size_t kMaxPackedValues = 2 * kMaxJsonValues;

// Throws an Error with `code` on text that is past the limits, or ends early. Allocates nothing.
void check_json_limits(std::string_view text, std::uint32_t code, int max_depth = kMaxJsonDepth);

// Throw an Error with `code` on text that is no JSON, is past the limits or repeats a key.
Json parse_json(std::string_view text, std::uint32_t code, int max_depth = kMaxJsonDepth);
SortedJson parse_sorted_json(std::string_view text, std::uint32_t code);

// MessagePack, which unlike JSON text carries paths that are not UTF-8.
std::string pack(const Json& value);
// Throws an Error with SK_ERROR_DAMAGED on bytes that are malformed or past the limits.
Json unpack(std::string_view bytes);

// The library's own conversions would round a fraction and wrap what is out of range.
template <typename AnyJson>
std::int64_t to_count(const AnyJson& json, std::string_view what, std::int64_t most = INT64_MAX) {
  const std::int64_t count = json.is_number_integer() ? json.template get<std::int64_t>() : -1;
  if (count < 0 || count > most) {
    throw Error(SK_ERROR_DAMAGED, "{:.200} is out of range, or no whole number", what);
  }
  return count;
}

}  // namespace shardkeep
