// The one exception that core throws, and its passage through the C ABI.
#pragma once

#include <fmt/format.h>

#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>

#include "base/temporary_names.h"
#include "shardkeep/types.h"

struct sk_error {
  std::uint32_t code;
  std::string message;
};

namespace shardkeep {

class Error : public std::runtime_error {
 public:
  template <typename... Args>
  Error(std::uint32_t code, fmt::format_string<Args...> format, Args&&... args)
      : std::runtime_error(hide_temporary_names(fmt::format(format, std::forward<Args>(args)...))),
        code_(code) {}

  std::uint32_t code() const { return code_; }

  // The same error, with `context` in front of its message.
  Error within(const std::string& context) const { return {code_, "{}: {}", context, what()}; }

 private:
  std::uint32_t code_;
};

// Goes on after a failure, so that one stubborn item does not hold up the rest.
class FirstFailure {
 public:
  template <typename Action>
  void attempt(const Action& action) {
    try {
      action();
    } catch (const Error& error) {
      if (!failure_) failure_ = error;
    }
  }

  void raise() const {
    if (failure_) throw Error(*failure_);
  }

 private:
  std::optional<Error> failure_;
};

// The exception being handled, whatever its type.
Error current_error();

// Never null: with no memory left it gives an error that says so.
sk_error* create_error(std::uint32_t code, const char* message) noexcept;
void destroy_error(sk_error* error) noexcept;

// Takes over the result of a call into a plugin or a trainer.
void throw_if_failed(sk_error* error);

// Runs `action` for a caller that takes no exceptions.
template <typename Action>
sk_error* catch_errors(const Action& action) noexcept {
  try {
    action();
    return nullptr;
  } catch (...) {
    const Error error = current_error();
    return create_error(error.code(), error.what());
  }
}

}  // namespace shardkeep
