#include "state/patterns.h"

#include <fnmatch.h>

#include <algorithm>

#include "base/error.h"

namespace shardkeep {
namespace {

bool fits_pattern(const std::string& pattern, const std::string& key) {
  return ::fnmatch(pattern.c_str(), key.c_str(), 0) == 0;
}

constexpr std::string_view kInnerMark = "/@.";

std::string outer_key_of(std::string_view name) {
  return std::string(key_of(name.substr(0, name.find(kInnerMark))));
}

}  // namespace

bool is_inner_name(std::string_view name) { return name.find(kInnerMark) != name.npos; }

KeyPatterns::KeyPatterns(const Names& patterns)
    : patterns_(patterns.begin(), patterns.end()), wild_(patterns) {
  std::erase_if(wild_, [](const auto& one) { return one.find_first_of("*?[\\") == one.npos; });
}

bool KeyPatterns::match(std::string_view name) const {
  const std::string key = outer_key_of(name);
  return patterns_.empty() || patterns_.contains(key) ||
         std::any_of(wild_.begin(), wild_.end(),
                     [&](const std::string& pattern) { return fits_pattern(pattern, key); });
}

void KeyPatterns::check_all_match(const Index& index, const std::string& holder) const {
  std::set<std::string> keys;
  for (const TensorInfo& info : index.tensors) keys.insert(outer_key_of(info.name));
  for (const Alias& alias : index.aliases) keys.insert(outer_key_of(alias.name));
  for (const std::string& pattern : patterns_) {
    const auto fits = [&](const std::string& key) { return fits_pattern(pattern, key); };
    if (keys.contains(pattern) || std::any_of(keys.begin(), keys.end(), fits)) continue;
    throw Error(SK_ERROR_CALL,
                "the pattern '{}' matches no tensor of {}; it must match a whole name after the "
                "object's and its slash, and * "
                "stands for any text",
                pattern, holder);
  }
}

}  // namespace shardkeep
