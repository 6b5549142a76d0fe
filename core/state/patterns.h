// Choosing tensors by shell patterns for their keys, which are their names less the object's.
#pragma once

#include <set>
#include <string>
#include <string_view>

#include "base/text.h"
#include "state/index.h"

namespace shardkeep {

// A tensor that is made of others, as a quantized one is, has entries named "<its name>/@.<more>".
bool is_inner_name(std::string_view name);

// With no pattern, every name matches. An inner one matches as its tensor's does.
class KeyPatterns {
 public:
  explicit KeyPatterns(const Names& patterns);

  bool match(std::string_view name) const;

  // Throws an Error with SK_ERROR_CALL for a pattern that matches no tensor or alias of the index,
  // which the message calls `holder`.
  void check_all_match(const Index& index, const std::string& holder) const;

 private:
  std::set<std::string, std::less<>> patterns_;  // there may be as many plain keys as tensors
  Names wild_;
};

}  // namespace shardkeep
