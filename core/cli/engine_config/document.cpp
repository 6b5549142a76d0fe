#include "cli/engine_config/document.h"

#include <algorithm>
#include <cmath>
#include <set>

namespace shardkeep {
namespace {

constexpr std::size_t kMostKeysWarnedOf = 20;
constexpr std::size_t kLongestKeyCompared = 100;

}  // namespace

Entry::Entry(const Document& document, std::string file, Names& warnings)
    : node_(document.empty() ? nullptr : &document.front()),
      file_(std::move(file)),
      warnings_(&warnings) {
  if (!is_map()) throw Error(SK_ERROR_CONFIG, "{} has no keys with values", file_);
}

Entry Entry::operator[](std::string_view key) const {
  Entry inner = *this;
  inner.node_ = nullptr;
  inner.key_ = key_.empty() ? std::string(key) : fmt::format("{}.{}", key_, key);
  if (node_ == nullptr) return inner;
  if (!is_map()) refuse("keys with values");
  for (const auto& [name, value] : node_->members) {
    if (name->text == key) inner.node_ = value->kind == Node::Kind::kNull ? nullptr : value;
  }
  return inner;
}

std::string Entry::word_of(const Node& node) { return fold_name(trimmed(node.text)); }

std::string Entry::text() const {
  if (node_ == nullptr || node_->kind != Node::Kind::kScalar) refuse("a single value");
  return trimmed(node_->text);
}

std::optional<bool> Entry::as_boolean() const {
  const std::string given = word();
  if (given == "true" || given == "yes" || given == "on" || given == "1") return true;
  if (given == "false" || given == "no" || given == "off" || given == "0") return false;
  return std::nullopt;
}

bool Entry::boolean() const {
  const std::optional<bool> value = as_boolean();
  if (node_ != nullptr && !value) refuse("true or false");
  return value.value_or(false);
}

double Entry::number() const {
  const std::optional<double> value = parse_number(text());
  if (!value) refuse("a number");
  return *value;
}

std::int64_t Entry::integer(std::int64_t least, std::int64_t most,
                            std::string_view expected) const {
  std::string digits = text();
  std::erase(digits, '_');
  const double value = parse_number(digits).value_or(NAN);
  if (value != std::floor(value) || value < least || value > most) refuse(expected);
  return static_cast<std::int64_t>(value);
}

Names Entry::names() const {
  if (node_ == nullptr) return {};
  if (node_->kind != Node::Kind::kList) return split_at(text(), ',');
  Names all;
  for (const Node* item : node_->items) {
    if (item->kind != Node::Kind::kScalar) refuse("names");
    all.push_back(trimmed(item->text));
  }
  return all;
}

std::string Entry::about(std::string_view remark) const {
  const std::string line = node_ != nullptr ? fmt::format(", line {}", node_->line) : "";
  return fmt::format("{}{}: {} {}", file_, line, key_, remark);
}

void Entry::refuse(std::string_view expected) const {
  if (node_ == nullptr) fail("is missing");
  if (node_->kind != Node::Kind::kScalar) fail(fmt::format("must be {}", expected));
  fail(fmt::format("must be {}, not '{:.200}'", expected, node_->text));
}

void Entry::fail(std::string_view reason) const {
  throw Error(SK_ERROR_CONFIG, "{}", about(reason));
}

void Entry::warn(std::string_view remark) const { warnings_->push_back(about(remark)); }

void Entry::warn_of_unknown_keys(std::string_view known, std::string_view optional_prefix) const {
  if (!is_map()) return;
  const Names candidates = split_at(known, ' ');
  const auto is_known = [&](const std::string& key) {
    return std::count(candidates.begin(), candidates.end(), key) > 0;
  };
  const std::string within = key_.empty() ? "" : " in " + key_;
  std::size_t unknown = 0;
  for (const auto& [name, value] : node_->members) {
    if (is_known(name->text) || is_known(std::string(optional_prefix) + name->text)) continue;
    if (++unknown > kMostKeysWarnedOf) continue;
    const std::string shown = name->text.substr(0, kLongestKeyCompared);
    warnings_->push_back(fmt::format("{}, line {}: unknown key '{}'{}; the nearest is '{}'", file_,
                                     name->line, shown, within, nearest(shown, candidates)));
  }
  if (unknown <= kMostKeysWarnedOf) return;
  warnings_->push_back(
      fmt::format("{}: {} more unknown keys{}", file_, unknown - kMostKeysWarnedOf, within));
}

}  // namespace shardkeep
