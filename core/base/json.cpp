#include "base/json.h"

#include <algorithm>
#include <vector>

namespace shardkeep {
namespace {

struct Limits {
  std::uint32_t code;
  int depth;
  std::size_t values;

  void check(std::int64_t depth_reached, std::size_t values_seen) const {
    if (depth_reached > depth) throw Error(code, "JSON nested more than {} deep", depth);
    if (values_seen > values) throw Error(code, "JSON with more than {} values", values);
  }
};

void make_room(Json::object_t& members, std::size_t count) { members.reserve(count); }
void make_room(SortedJson::object_t& /*members*/, std::size_t /*count*/) {}

// Takes the parser's events. The library's own builder searches an ordered object for each key, and
// copies the members whenever it grows, so its time is quadratic.
template <typename Result>
class Builder {
 public:
  explicit Builder(std::uint32_t code) : code_(code), open_(1) {}

  Result take() { return std::move(open_.front().items.at(0)); }

  bool null() { return add(nullptr); }
  bool boolean(bool value) { return add(value); }
  bool number_integer(std::int64_t value) { return add(value); }
  bool number_unsigned(std::uint64_t value) { return add(value); }
  bool number_float(double value, const std::string& /*text*/) { return add(value); }
  bool string(std::string& value) { return add(std::move(value)); }
  bool binary(typename Result::binary_t& value) { return add(std::move(value)); }

  bool start_array(std::size_t /*claimed*/) { return descend(); }
  bool start_object(std::size_t /*claimed*/) { return descend(); }
  bool key(std::string& name) {
    open_.back().keys.push_back(std::move(name));
    return true;
  }

  bool end_array() { return add(std::move(ascend().items)); }
  bool end_object() {
    Container closed = ascend();
    check_distinct(closed.keys);
    Result object = Result::object();
    auto& members = object.template get_ref<typename Result::object_t&>();
    make_room(members, closed.keys.size());
    for (std::size_t i = 0; i < closed.keys.size(); ++i) {
      if constexpr (std::is_same_v<Result, Json>) {
        members.emplace_back(std::move(closed.keys[i]), std::move(closed.items[i]));
      } else {
        members.emplace(std::move(closed.keys[i]), std::move(closed.items[i]));
      }
    }
    return add(std::move(object));
  }

  bool parse_error(std::size_t /*position*/, const std::string& /*token*/,
                   const std::exception& error) {
    // It quotes the last token, however long.
    throw Error(code_, "not valid JSON ({:.300})", error.what());
  }

 private:
  struct Container {
    std::vector<std::string> keys;
    typename Result::array_t items;
  };

  bool add(Result value) {
    open_.back().items.push_back(std::move(value));
    return true;
  }

  bool descend() {
    open_.emplace_back();
    return true;
  }

  Container ascend() {
    Container closed = std::move(open_.back());
    open_.pop_back();
    return closed;
  }

  void check_distinct(const std::vector<std::string>& keys) {
    sorted_.assign(keys.begin(), keys.end());
    check_distinct_keys(sorted_, code_);
  }

  const std::uint32_t code_;
  std::vector<Container> open_;  // the first holds the result
  std::vector<std::string_view> sorted_;
};

template <typename Result>
Result parse(std::string_view text, std::uint32_t code, int max_depth) {
  check_json_limits(text, code, max_depth);
  Builder<Result> builder(code);
  Result::sax_parse(text, &builder);
  return builder.take();
}

}  // namespace

void check_json_limits(std::string_view text, std::uint32_t code, int max_depth) {
  const Limits limits{code, max_depth, kMaxJsonValues};
  std::int64_t depth = 0;
  std::size_t values = 1;
  // The parser would take it for the end.
  if (text.find('\0') != std::string_view::npos) throw Error(code, "not valid JSON (it has a NUL)");
  bool in_string = false;
  for (std::size_t at = 0; at < text.size(); ++at) {
    const char c = text[at];
    if (c == '"') {
      at = end_of_json_string(text, at);
      in_string = at == text.size();
    } else if (c == '[' || c == '{') {
      limits.check(++depth, ++values);
    } else if (c == ',') {
      limits.check(depth, ++values);
    } else if (c == ']' || c == '}') {
      --depth;
    }
  }
  if (depth > 0 || in_string) throw Error(code, "not valid JSON (it ends early)");
}

void check_distinct_keys(std::span<std::string_view> keys, std::uint32_t code) {
  std::ranges::sort(keys);
  const auto twice = std::ranges::adjacent_find(keys);
  if (twice == keys.end()) return;
  throw Error(code, "not valid JSON (an object has the key '{:.200}' twice)", *twice);
}

std::size_t end_of_json_string(std::string_view text, std::size_t start) {
  for (std::size_t at = start; (at = text.find('"', at + 1)) != std::string_view::npos;) {
    const std::size_t backslashes = at - 1 - text.find_last_not_of('\\', at - 1);
    if (backslashes % 2 == 0) return at;
  }
  return text.size();
}

Json parse_json(std::string_view text, std::uint32_t code, int max_depth) {
  return parse<Json>(text, code, max_depth);
}

SortedJson parse_sorted_json(std::string_view text, std::uint32_t code) {
  return parse<SortedJson>(text, code, kMaxJsonDepth);
}

void append_quoted(std::string& text, std::string_view string) {
  if (std::ranges::all_of(string, is_plain_in_json)) {
    ((text += '"') += string) += '"';
  } else {
    text += Json(string).dump();
  }
}

}  // namespace shardkeep
