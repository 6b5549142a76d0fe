// The floating-point types that a user may ask for.
#pragma once

#include <array>

#include "base/text.h"

namespace shardkeep {

struct Precision {
  const char* brief;
  const char* torch;
  const char* dtype;
};

// By either of its first two names. Null if there is none.
inline const Precision* find_precision(std::string_view given) {
  static constexpr std::array<Precision, 3> kPrecisions{
      {{"bf16", "bfloat16", "BF16"}, {"fp16", "float16", "F16"}, {"fp32", "float32", "F32"}}};
  const std::string name = fold_name(given);
  for (const Precision& precision : kPrecisions) {
    if (name == precision.brief || name == precision.torch) return &precision;
  }
  return nullptr;
}

}  // namespace shardkeep
