// Lets a struct travel between ranks. base/wire.h has the codec.
#pragma once

#include <tuple>

// Goes last in a struct, and names all of its members in order. Both ends of the channel then share
// one definition, and a member that is left out does not compile.
#define SHARDKEEP_FIELDS(...)                                            \
  static auto fields_of(auto& self) {                                    \
    auto& [__VA_ARGS__] = self; /* NOLINT(bugprone-macro-parentheses) */ \
    return std::tie(__VA_ARGS__);                                        \
  }
