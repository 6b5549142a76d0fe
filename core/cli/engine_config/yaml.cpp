// libyaml's events, gathered into a Document.
#include <yaml.h>

#include <map>
#include <new>

#include "cli/engine_config/document.h"

namespace shardkeep {
namespace {

// A few lines of merges can double a map many times.
constexpr std::size_t kMostMergedKeys = 100'000;

class YamlReader {
 public:
  explicit YamlReader(std::string_view text) {
    if (yaml_parser_initialize(&parser_) == 0) throw std::bad_alloc();
    yaml_parser_set_input_string(&parser_, reinterpret_cast<const unsigned char*>(text.data()),
                                 text.size());
  }
  ~YamlReader() {
    yaml_event_delete(&event_);
    yaml_parser_delete(&parser_);
  }
  YamlReader(const YamlReader&) = delete;
  YamlReader& operator=(const YamlReader&) = delete;

  Document read() && {
    while (advance() != YAML_STREAM_END_EVENT) {
      if (event_.type != YAML_DOCUMENT_START_EVENT) continue;
      advance();
      const bool is_first = document_.empty();
      if (read_node(0)->kind != Node::Kind::kNull && !is_first) fail("a second document ends here");
    }
    return std::move(document_);
  }

 private:
  static std::string text_of(const yaml_char_t* text) {
    return text != nullptr ? reinterpret_cast<const char*>(text) : "";
  }

  [[noreturn]] void fail(std::string_view problem) const {
    throw Error(SK_ERROR_CONFIG, "line {}: not valid YAML: {}", event_.start_mark.line + 1,
                problem);
  }

  yaml_event_type_t advance() {
    yaml_event_delete(&event_);
    if (yaml_parser_parse(&parser_, &event_) != 0) return event_.type;
    event_.start_mark = parser_.problem_mark;
    fail(parser_.problem != nullptr ? parser_.problem : "out of memory");
  }

  // The one that starts with the current event.
  const Node* read_node(int depth) {
    if (depth > kMaxDocumentDepth) fail(fmt::format("nested more than {} deep", kMaxDocumentDepth));
    if (event_.type == YAML_ALIAS_EVENT) {
      const auto found = anchors_.find(text_of(event_.data.alias.anchor));
      if (found == anchors_.end()) fail("an alias has no anchor");
      return found->second;
    }
    Node& node = document_.emplace_back();
    node.line = static_cast<std::int64_t>(event_.start_mark.line) + 1;
    std::string anchor;
    if (event_.type == YAML_SCALAR_EVENT) {
      anchor = text_of(event_.data.scalar.anchor);
      node.text.assign(reinterpret_cast<const char*>(event_.data.scalar.value),
                       event_.data.scalar.length);
      const bool is_null =
          event_.data.scalar.style == YAML_PLAIN_SCALAR_STYLE &&
          (node.text.empty() || node.text == "~" || fold_name(node.text) == "null");
      node.kind = is_null ? Node::Kind::kNull : Node::Kind::kScalar;
    } else if (event_.type == YAML_SEQUENCE_START_EVENT) {
      anchor = text_of(event_.data.sequence_start.anchor);
      node.kind = Node::Kind::kList;
      while (advance() != YAML_SEQUENCE_END_EVENT) node.items.push_back(read_node(depth + 1));
    } else {
      anchor = text_of(event_.data.mapping_start.anchor);
      node.kind = Node::Kind::kMap;
      while (advance() != YAML_MAPPING_END_EVENT) read_member(node, depth + 1);
    }
    anchors_[anchor] = &node;
    return &node;
  }

  void read_member(Node& map, int depth) {
    const Node* key = read_node(depth);
    advance();
    const Node* value = read_node(depth);
    if (key->text != "<<") {
      map.members.emplace_back(key, value);
      return;
    }
    // Merged keys go in front, where the map's own and those merged earlier override them.
    for (const Node* merged :
         value->kind == Node::Kind::kList ? value->items : std::vector{value}) {
      merged_keys_ += merged->members.size() + map.members.size() + 1;
      if (merged_keys_ > kMostMergedKeys) fail("it merges too many keys");
      map.members.insert(map.members.begin(), merged->members.begin(), merged->members.end());
    }
  }

  yaml_parser_t parser_{};
  yaml_event_t event_{};
  Document document_;
  std::map<std::string, const Node*> anchors_;
  std::size_t merged_keys_ = 0;
};

}  // namespace

Document parse_yaml(std::string_view text) { return YamlReader(text).read(); }

}  // namespace shardkeep
