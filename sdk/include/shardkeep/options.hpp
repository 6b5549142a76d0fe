// [strategy.options], borrowed for a strategy's constructor. One that it does not ask for is an
// error.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <initializer_list>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "shardkeep/abi.hpp"
#include "shardkeep/plugin.h"

namespace shardkeep {

// Each gives nothing for an option that is not set, and throws for one with a wrong value.
class Options {
 public:
  explicit Options(const sk_strategy_setup& setup)
      : unread_(read_sized_array(setup.options, setup.option_count)) {}

  std::optional<sk_option> take(std::string_view key) {
    known_ += (known_.empty() ? "" : ", ") + std::string(key);
    const auto found = std::find_if(unread_.begin(), unread_.end(),
                                    [&](const sk_option& option) { return option.key == key; });
    if (found == unread_.end()) return std::nullopt;
    const sk_option option = *found;
    unread_.erase(found);
    return option;
  }

  std::optional<bool> take_boolean(std::string_view key) {
    const std::optional<sk_option> option = take(key);
    if (!option) return std::nullopt;
    if (option->type != SK_OPTION_BOOLEAN) refuse(key, "true or false");
    return option->integer != 0;
  }

  std::optional<std::int64_t> take_integer(std::string_view key, std::int64_t least,
                                           std::int64_t most) {
    const std::optional<sk_option> option = take(key);
    if (!option) return std::nullopt;
    if (option->type != SK_OPTION_INTEGER || option->integer < least || option->integer > most) {
      refuse(key, "a whole number from " + std::to_string(least) + " to " + std::to_string(most));
    }
    return option->integer;
  }

  std::optional<double> take_real(std::string_view key, double least, double most) {
    const std::optional<sk_option> option = take(key);
    if (!option) return std::nullopt;
    const bool is_whole = option->type == SK_OPTION_INTEGER;
    const double value = is_whole ? static_cast<double>(option->integer) : option->real;
    if ((is_whole || option->type == SK_OPTION_REAL) && least <= value && value <= most) {
      return value;
    }
    std::string wanted(64, '\0');
    wanted.resize(
        std::snprintf(wanted.data(), wanted.size(), "a number from %g to %g", least, most));
    refuse(key, wanted);
  }

  std::optional<std::string> take_choice(std::string_view key,
                                         std::initializer_list<std::string> choices) {
    const std::optional<sk_option> option = take(key);
    if (!option) return std::nullopt;
    std::string wanted;
    for (const std::string& choice : choices) {
      if (option->type == SK_OPTION_STRING && option->text == choice) return choice;
      wanted.append(wanted.empty() ? "\"" : " or \"").append(choice).append("\"");
    }
    refuse(key, wanted);
  }

 private:
  template <typename Strategy>
  friend class Plugin;

  [[noreturn]] static void refuse(std::string_view key, const std::string& wanted) {
    throw std::invalid_argument("option '" + std::string(key) + "' must be " + wanted);
  }

  void refuse_unread() const {
    if (unread_.empty()) return;
    throw std::invalid_argument("unknown option '" + std::string(unread_.front().key) +
                                "'; it takes " + (known_.empty() ? "none" : known_));
  }

  std::vector<sk_option> unread_;
  std::string known_;
};

}  // namespace shardkeep
