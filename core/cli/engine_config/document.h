// Another tool's settings as a tree. Scalars stay text, since people spell their values loosely.
#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/text.h"
#include "io/file_system.h"

namespace shardkeep {

inline constexpr int kMaxDocumentDepth = 64;

struct Node {
  enum class Kind { kNull, kScalar, kList, kMap };

  Kind kind = Kind::kNull;
  std::int64_t line = 1;
  std::string text;
  std::vector<const Node*> items;
  std::vector<std::pair<const Node*, const Node*>> members;  // key and value
};

// The root comes first. YAML's aliases share nodes.
using Document = std::deque<Node>;

// Each throws an Error with SK_ERROR_CONFIG that starts with the line.
Document parse_yaml(std::string_view text);
// Hjson is JSON with comments, and with quotes and commas optional.
Document parse_hjson(std::string_view text);

// A place in a document, which may have nothing. Borrows both the document and the warnings. What
// cannot be read as it is asked for throws an Error with SK_ERROR_CONFIG.
class Entry {
 public:
  Entry(const Document& document, std::string file, Names& warnings);

  // A null counts as left out. Of a key that is there twice, the last counts.
  Entry operator[](std::string_view key) const;
  explicit operator bool() const { return node_ != nullptr; }
  bool is_map() const { return node_ != nullptr && node_->kind == Node::Kind::kMap; }
  bool is_auto() const { return node_ != nullptr && word_of(*node_) == "auto"; }

  std::string text() const;
  // Folded, for comparing. Empty if it is left out.
  std::string word() const { return node_ != nullptr ? fold_name(text()) : ""; }
  std::optional<bool> as_boolean() const;
  bool boolean() const;
  double number() const;
  std::int64_t integer(std::int64_t least, std::int64_t most, std::string_view expected) const;
  // From a list, or from text with commas.
  Names names() const;

  [[noreturn]] void refuse(std::string_view expected) const;
  [[noreturn]] void fail(std::string_view reason) const;
  void warn(std::string_view remark) const;
  // `known` has spaces between its keys. Each may also be written without `optional_prefix`.
  void warn_of_unknown_keys(std::string_view known, std::string_view optional_prefix = "") const;

 private:
  static std::string word_of(const Node& node);
  std::string about(std::string_view remark) const;

  const Node* node_;
  std::string file_;
  std::string key_;  // with those of the maps around it
  Names* warnings_;
};

}  // namespace shardkeep
