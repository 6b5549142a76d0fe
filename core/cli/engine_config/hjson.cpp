// Hjson, as which DeepSpeed reads its configuration. Debian has no C or C++ library for it.
#include <algorithm>

#include "base/json.h"
#include "cli/engine_config/document.h"

namespace shardkeep {
namespace {

class HjsonReader {
 public:
  explicit HjsonReader(std::string_view text) : rest_(text) {}

  Document read() && {
    if (rest_.find('\0') != std::string_view::npos) fail("it is not UTF-8");
    take("\xEF\xBB\xBF");
    skip_blanks();
    if (rest_.starts_with('{') || rest_.starts_with('[')) {
      read_value(0);
    } else if (!rest_.empty()) {
      read_members(add(Node::Kind::kMap), "", 1);  // the outermost braces are optional
    }
    skip_blanks();
    if (!rest_.empty()) fail("there is more after its end");
    return std::move(document_);
  }

 private:
  [[noreturn]] void fail(std::string_view problem) const {
    throw Error(SK_ERROR_CONFIG, "line {}: not valid JSON or Hjson: {}", line_, problem);
  }

  Node& add(Node::Kind kind, std::string_view text = "") {
    return document_.emplace_back(Node{kind, line_, std::string(text)});
  }

  std::string_view consume(std::size_t count) {
    const std::string_view taken = rest_.substr(0, count);
    line_ += std::count(taken.begin(), taken.end(), '\n');
    rest_.remove_prefix(taken.size());
    return taken;
  }

  bool take(std::string_view token) {
    return rest_.starts_with(token) && consume(token.size()) == token;
  }

  std::string_view consume_through(std::string_view end) {
    const std::size_t at = rest_.find(end);
    if (at == std::string_view::npos) fail(fmt::format("the closing {} is missing", end));
    return consume(at + end.size()).substr(0, at);
  }

  void skip_blanks() {
    while (true) {
      consume(rest_.find_first_not_of(" \t\r\n"));
      if (take("/*")) {
        consume_through("*/");
      } else if (take("#") || take("//")) {
        consume(rest_.find_first_of("\r\n"));
      } else {
        return;
      }
    }
  }

  // `end` is empty for the end of the text.
  bool take_end(std::string_view end) {
    skip_blanks();
    if (rest_.empty() && !end.empty()) fail(fmt::format("the closing {} is missing", end));
    return end.empty() ? rest_.empty() : take(end);
  }

  void take_comma() {
    skip_blanks();
    take(",");
  }

  void read_members(Node& map, std::string_view end, int depth) {
    while (!take_end(end)) {
      const Node& key =
          is_at_quote() ? read_quoted()
                        : add(Node::Kind::kScalar, consume(rest_.find_first_of(":{}[], \t\r\n")));
      skip_blanks();
      if (!take(":")) fail("a key and a colon should come here");
      map.members.emplace_back(&key, &read_value(depth));
      take_comma();
    }
  }

  const Node& read_value(int depth) {
    if (depth > kMaxDocumentDepth) fail(fmt::format("nested more than {} deep", kMaxDocumentDepth));
    skip_blanks();
    if (take("{")) {
      Node& map = add(Node::Kind::kMap);
      read_members(map, "}", depth + 1);
      return map;
    }
    if (take("[")) {
      Node& list = add(Node::Kind::kList);
      for (; !take_end("]"); take_comma()) list.items.push_back(&read_value(depth + 1));
      return list;
    }
    if (take("'''")) return add(Node::Kind::kScalar, consume_through("'''"));
    return is_at_quote() ? read_quoted() : read_bare();
  }

  bool is_at_quote() const { return rest_.starts_with('"') || rest_.starts_with('\''); }

  // Spelled again as JSON, whose parser knows the escapes.
  const Node& read_quoted() {
    const std::string_view quote = consume(1);
    std::string json;
    while (!take(quote)) {
      if (rest_.empty() || rest_.starts_with('\n')) fail("a closing quote is missing");
      if (take("\\'")) {
        json += '\'';
      } else if (take("\"")) {
        json += "\\\"";
      } else {
        json += consume(rest_.starts_with('\\') ? 2 : 1);
      }
    }
    try {
      return add(Node::Kind::kScalar,
                 parse_json('"' + json + '"', SK_ERROR_CONFIG).get<std::string>());
    } catch (const Error&) {
      fail("a string is not UTF-8, or has a control character or a backslash that is not escaped");
    }
  }

  // A number or a keyword ends at punctuation or a comment, and other text with its line.
  const Node& read_bare() {
    const std::string word = fold_name(rest_.substr(0, rest_.find_first_of(",]}#/ \t\r\n")));
    if (word.empty() && !rest_.starts_with('/')) fail("a value should come here");
    const bool is_number = !word.empty() && word.find_first_not_of("0123456789_+.e") == word.npos;
    if (word == "null") return add(Node::Kind::kNull, consume(word.size()));
    const bool is_short = is_number || word == "true" || word == "false";
    const std::size_t next = rest_.find_first_not_of(" \t", word.size());
    const bool ends =
        next == rest_.npos || std::string_view(",]}#/\r\n").find(rest_[next]) != rest_.npos;
    return add(Node::Kind::kScalar,
               consume(is_short && ends ? word.size() : rest_.find_first_of("\r\n")));
  }

  std::string_view rest_;
  std::int64_t line_ = 1;
  Document document_;
};

}  // namespace

Document parse_hjson(std::string_view text) { return HjsonReader(text).read(); }

}  // namespace shardkeep
