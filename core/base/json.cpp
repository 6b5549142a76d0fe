#include "base/json.h"

#include "base/error.h"

namespace shardkeep {
namespace {

void check_depth(std::string_view text, std::uint32_t code, int max_depth) {
  int depth = 0;
  bool in_string = false;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (c == '"') {
      in_string = !in_string;
    } else if (in_string) {
      if (c == '\\') ++i;
    } else if (c == '[' || c == '{') {
      if (++depth > max_depth) throw Error(code, "JSON nested more than {} deep", max_depth);
    } else if (c == ']' || c == '}') {
      --depth;
    }
  }
}

template <typename Result>
Result parse(std::string_view text, std::uint32_t code, int max_depth) {
  check_depth(text, code, max_depth);
  try {
    return Result::parse(text);
  } catch (const Json::exception& error) {
    throw Error(code, "not valid JSON ({})", error.what());
  }
}

}  // namespace

Json parse_json(std::string_view text, std::uint32_t code, int max_depth) {
  return parse<Json>(text, code, max_depth);
}

SortedJson parse_sorted_json(std::string_view text, std::uint32_t code) {
  return parse<SortedJson>(text, code, kMaxJsonDepth);
}

std::string pack(const Json& value) {
  std::string bytes;
  Json::to_msgpack(value, bytes);
  return bytes;
}

Json unpack(std::string_view bytes) { return Json::from_msgpack(bytes); }

}  // namespace shardkeep
