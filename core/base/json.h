// Reading JSON that nobody vouches for. Time and memory grow in proportion to the
// input, up to the limits here.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "base/error.h"

namespace shardkeep {

template <typename Integer, typename AnyJson>
std::optional<Integer> to_integer(const AnyJson& json) {
  const auto narrow = [](const auto* stored) -> std::optional<Integer> {
    if (stored == nullptr || !std::in_range<Integer>(*stored)) return std::nullopt;
    return static_cast<Integer>(*stored);
  };
  return json.is_number_unsigned() ? narrow(json.template get_ptr<const std::uint64_t*>())
                                   : narrow(json.template get_ptr<const std::int64_t*>());
}

// The library's own conversion to an integer would round a fraction and wrap what is out of range,
// and is undefined for a large float.
template <typename Value, typename = void>
struct ExactSerializer : nlohmann::adl_serializer<Value> {};

template <typename Integer>
struct ExactSerializer<
    Integer, std::enable_if_t<std::is_integral_v<Integer> && !std::is_same_v<Integer, bool>>> {
  static void to_json(auto& json, Integer value) { nlohmann::to_json(json, value); }

  template <typename AnyJson>
  static void from_json(const AnyJson& json, Integer& value) {
    const std::optional<Integer> exact = to_integer<Integer>(json);
    if (!exact) throw AnyJson::type_error::create(302, "out of range, or no whole number", &json);
    value = *exact;
  }
};

template <typename Enum>
struct ExactSerializer<Enum, std::enable_if_t<std::is_enum_v<Enum>>> {
  static void to_json(auto& json, Enum value) {
    json = static_cast<std::underlying_type_t<Enum>>(value);
  }
  static void from_json(const auto& json, Enum& value) {
    value = static_cast<Enum>(json.template get<std::underlying_type_t<Enum>>());
  }
};

template <template <typename, typename, typename...> typename Object>
using ExactJson = nlohmann::basic_json<Object, std::vector, std::string, bool, std::int64_t,
                                       std::uint64_t, double, std::allocator, ExactSerializer>;

// Keeps the order of keys, and finds one by a linear search: long tables are arrays.
using Json = ExactJson<nlohmann::ordered_map>;

// Sorts its keys, for the formats of others that have long objects.
using SortedJson = ExactJson<std::map>;

// Copying and printing JSON recurse, so deeper input is refused before it is parsed.
inline constexpr int kMaxJsonDepth = 256;
// Two bytes of text can take 16 of memory, so a limit on bytes alone would allow too much.
inline constexpr std::size_t kMaxJsonValues = std::size_t{1} << 24;

// Throws an Error with `code` on text that is past the limits, or ends early. Allocates nothing.
void check_json_limits(std::string_view text, std::uint32_t code, int max_depth = kMaxJsonDepth);

// Throw an Error with `code` on text that is no JSON, is past the limits or repeats a key.
Json parse_json(std::string_view text, std::uint32_t code, int max_depth = kMaxJsonDepth);
SortedJson parse_sorted_json(std::string_view text, std::uint32_t code);

// Throws likewise if one is there twice. It may reorder them.
void check_distinct_keys(std::span<std::string_view> keys, std::uint32_t code);

// Whether it stands for itself in a string.
inline bool is_plain_in_json(char c) { return c >= ' ' && c <= '~' && c != '"' && c != '\\'; }
// The place of the quote that ends the string which begins at `start`, or the size of the text.
std::size_t end_of_json_string(std::string_view text, std::size_t start);

// As a JSON string. Throws as Json::dump does if it is not UTF-8.
void append_quoted(std::string& text, std::string_view string);

// For files, whose errors name the value.
template <typename AnyJson>
std::int64_t to_count(const AnyJson& json, std::string_view what, std::int64_t most = INT64_MAX) {
  const std::int64_t count = to_integer<std::int64_t>(json).value_or(-1);
  if (count < 0 || count > most) {
    throw Error(SK_ERROR_DAMAGED, "{:.200} is out of range, or no whole number", what);
  }
  return count;
}

}  // namespace shardkeep
