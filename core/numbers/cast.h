// Giving floating-point numbers another precision.
#pragma once

#include <cstddef>
#include <cstdint>

#include "shardkeep/dtype.hpp"

namespace shardkeep {

// Floats of 16 bits or more. Narrower ones are of no use without their scales.
bool is_castable(const DType& dtype);

// From one castable dtype to another, with one rounding to the nearest. Returns how many
// finite numbers became infinite.
std::int64_t cast_numbers(const DType& from, const std::byte* numbers, std::int64_t count,
                          const DType& to, std::byte* result);

}  // namespace shardkeep
