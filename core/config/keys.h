// The keys of shardkeep.toml, and how each is read.
#pragma once

#include <toml++/toml.h>

#include <algorithm>
#include <cstdlib>
#include <span>
#include <sstream>

#include "base/error.h"
#include "base/text.h"
#include "config/config.h"
#include "io/url.h"

namespace shardkeep {

// One key's value, with what is needed to complain about it.
class Setting {
 public:
  Setting(const toml::node& node, std::string key, std::string place, const Path& base)
      : node_(node), key_(std::move(key)), place_(std::move(place)), base_(base) {}

  const toml::node& node() const { return node_; }

  [[noreturn]] void refuse(std::string_view expected) const {
    std::ostringstream given;
    node_.visit([&](const auto& value) { given << value; });
    throw Error(SK_ERROR_CONFIG, "{}: {} must be {}, not {}", place_, key_, expected,
                node_.is_table() ? "a table" : given.str());
  }

  std::string text() const {
    if (!node_.is_string() || node_.as_string()->get().empty()) refuse("a string with some text");
    return node_.as_string()->get();
  }

  std::int64_t integer(std::int64_t least, std::int64_t most, std::string_view expected) const {
    const auto value = node_.is_number() ? node_.value<std::int64_t>() : std::nullopt;
    if (!value || *value < least || *value > most) refuse(expected);
    return *value;
  }

  bool boolean() const {
    if (!node_.is_boolean()) refuse("true or false, without quotes");
    return node_.value_or(false);
  }

  double duration(std::string_view unit) const {
    const double amount = node_.is_number() ? node_.value_or(0.0) : 0.0;
    if (!(amount > 0)) refuse(fmt::format("a number of {} above 0", unit));
    return std::min(amount, kMaxDuration);
  }

  Path path_or_url() const { return is_url(text()) ? Url(text()).path() : path(); }

  Path path() const {
    std::string given = text();
    // "runs\new" has a line break in it, which nobody means.
    if (std::any_of(given.begin(), given.end(), [](unsigned char c) { return c < ' '; })) {
      refuse("a path without control characters (separate folders with /)");
    }
    check_local_path(given);
    const char* home = std::getenv("HOME");
    if (home != nullptr && (given == "~" || given.starts_with("~/"))) given.replace(0, 1, home);
    return absolute_path(base_ / given);
  }

  std::vector<Path> paths() const {
    if (node_.is_string()) return {path()};
    if (!node_.is_array()) refuse("a list of paths");
    std::vector<Path> all;
    for (const toml::node& item : *node_.as_array()) {
      all.push_back(Setting(item, "each of " + key_, place_, base_).path());
    }
    return all;
  }

  Names texts() const {
    if (node_.is_string()) return {text()};
    if (!node_.is_array()) refuse("a list of names");
    Names all;
    for (const toml::node& item : *node_.as_array()) {
      all.push_back(Setting(item, "each of " + key_, place_, base_).text());
    }
    return all;
  }

 private:
  static constexpr double kMaxDuration = 1e9;

  const toml::node& node_;
  std::string key_;
  std::string place_;
  const Path& base_;
};

struct Key {
  std::string_view table;
  std::string_view name;
  void (*read)(const Setting&, Config&);
};

std::span<const Key> keys();

}  // namespace shardkeep
