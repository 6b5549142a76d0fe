#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

namespace shardkeep {

// Keeps the order of keys, and finds one by a linear search: long tables are arrays.
using Json = nlohmann::ordered_json;

// Sorts its keys, for the formats of others that have long objects.
using SortedJson = nlohmann::json;

// Copying and printing JSON recurse, so deeper input is refused before it is parsed.
inline constexpr int kMaxJsonDepth = 256;

// Throw an Error with `code` on text that is no JSON or nests deeper than `max_depth`.
Json parse_json(std::string_view text, std::uint32_t code, int max_depth = kMaxJsonDepth);
SortedJson parse_sorted_json(std::string_view text, std::uint32_t code);

// MessagePack, which unlike JSON text carries paths that are not UTF-8.
std::string pack(const Json& value);
Json unpack(std::string_view bytes);

}  // namespace shardkeep
