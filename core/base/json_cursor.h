// Reads JSON in place, for tables with a row for each tensor. A tree of those takes ten times as
// long, and several times the memory of what is read from it.
#pragma once

#include <deque>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"

namespace shardkeep {

// Borrows the text. Each call takes the next value, and throws an Error with SK_ERROR_DAMAGED if
// that is of another kind, or if parse_json would refuse it.
class JsonCursor {
 public:
  // Checks the limits first.
  explicit JsonCursor(std::string_view text);

  bool is_at(char start) { return peek() == start; }

  // `take` gets each key, and must take its value.
  template <typename Take>
  void object(const Take& take) {
    const std::size_t first = keys_.size();
    items('{', '}', [&] {
      const std::string_view key = keys_.emplace_back(string());
      expect(':');
      take(key);
    });
    check_distinct_keys(std::span(keys_).subspan(first), SK_ERROR_DAMAGED);
    keys_.resize(first);
  }
  template <typename Take>
  void array(const Take& take) {
    items('[', ']', take);
  }
  // It lasts as long as the cursor and the text.
  std::string_view string();
  // As to_count.
  std::int64_t count(std::string_view what, std::int64_t most = INT64_MAX);
  // Of any kind.
  Json value();
  // After the last.
  void end();

  // For a member that an object must have had.
  template <typename Value>
  static Value required(std::optional<Value> value, std::string_view key) {
    if (!value) throw Error(SK_ERROR_DAMAGED, "it is malformed (key '{}' not found)", key);
    return std::move(*value);
  }

 private:
  template <typename Take>
  void items(char open, char close, const Take& take) {
    expect(open);
    for (bool has_more = peek() != close; has_more; at_ += has_more ? 1 : 0) {
      take();
      has_more = peek() == ',';
    }
    expect(close);
  }

  // Past any blanks. NUL at the end.
  char peek() {
    while (at_ < text_.size() && is_blank(text_[at_])) ++at_;
    return at_ < text_.size() ? text_[at_] : '\0';
  }
  static bool is_blank(char c) { return c == ' ' || c == '\n' || c == '\t' || c == '\r'; }
  void expect(char wanted);
  std::string_view skip_value();

  const std::string_view text_;
  std::size_t at_ = 0;
  std::vector<std::string_view> keys_;  // of the objects that are open
  std::deque<std::string> unescaped_;
};

}  // namespace shardkeep
