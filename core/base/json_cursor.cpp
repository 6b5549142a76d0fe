#include "base/json_cursor.h"

#include <charconv>

namespace shardkeep {

JsonCursor::JsonCursor(std::string_view text) : text_(text) {
  check_json_limits(text, SK_ERROR_DAMAGED);
}

void JsonCursor::expect(char wanted) {
  if (peek() != wanted) {
    throw Error(SK_ERROR_DAMAGED, "it is malformed (no '{}' at byte {})", wanted, at_);
  }
  ++at_;
}

void JsonCursor::end() {
  if (peek() != '\0')
    throw Error(SK_ERROR_DAMAGED, "it is malformed (more follows at byte {})", at_);
}

std::string_view JsonCursor::string() {
  expect('"');
  const std::size_t start = at_;
  while (at_ < text_.size() && is_plain_in_json(text_[at_])) ++at_;
  if (at_ < text_.size() && text_[at_] == '"') return text_.substr(start, at_++ - start);
  // JSON inside a string is long, and has no other escape than that of its quotes.
  std::string& unescaped = unescaped_.emplace_back();
  for (at_ = start; at_ + 1 < text_.size(); unescaped += text_[at_++]) {
    if (text_[at_] == '"') {
      ++at_;
      return unescaped;
    }
    if (text_[at_] == '\\' && text_[at_ + 1] == '"') {
      ++at_;
    } else if (!is_plain_in_json(text_[at_])) {
      break;
    }
  }
  at_ = start - 1;
  return unescaped = std::move(value().get_ref<std::string&>());
}

std::int64_t JsonCursor::count(std::string_view what, std::int64_t most) {
  const std::string_view digits = skip_value();
  std::int64_t count = -1;
  const char* end = std::from_chars(digits.data(), digits.data() + digits.size(), count).ptr;
  const bool is_plain =
      end == digits.data() + digits.size() && (digits.size() == 1 || !digits.starts_with('0'));
  if (is_plain && count >= 0 && count <= most) return count;
  return to_count(parse_json(digits, SK_ERROR_DAMAGED), what, most);
}

Json JsonCursor::value() { return parse_json(skip_value(), SK_ERROR_DAMAGED); }

// By its brackets alone, so whoever takes the text has yet to check it.
std::string_view JsonCursor::skip_value() {
  peek();
  const std::size_t start = at_;
  for (int depth = 0; at_ < text_.size(); ++at_) {
    const char c = text_[at_];
    if (c == '"') {
      at_ = end_of_json_string(text_, at_);
    } else if (c == '[' || c == '{') {
      ++depth;
    } else if (c == ']' || c == '}') {
      if (--depth < 0) break;
    } else if (depth == 0 && (c == ',' || c == ':' || is_blank(c))) {
      break;
    }
  }
  at_ = std::min(at_, text_.size());
  return text_.substr(start, at_ - start);
}

}  // namespace shardkeep
