// The 16-bit floats, for compilers that lack them.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>

namespace shardkeep {

// A file's numbers need not be aligned.
template <typename Number>
Number load_number(const std::byte* numbers, std::int64_t index) {
  Number number;
  std::memcpy(&number, numbers + index * sizeof number, sizeof number);
  return number;
}

inline float from_bf16(std::uint16_t bits) {
  return std::bit_cast<float>(std::uint32_t{bits} << 16);
}

inline float from_fp16(std::uint16_t bits) {
  const std::uint32_t shifted = (bits & 0x7fffU) << 13;
  // The product moves the exponent's bias, and normalizes a subnormal number.
  const auto finite = std::bit_cast<std::uint32_t>(std::bit_cast<float>(shifted) * 0x1p112F);
  const std::uint32_t magnitude = (bits & 0x7c00U) == 0x7c00U ? shifted | 0x7f800000U : finite;
  return std::bit_cast<float>(magnitude | (bits & 0x8000U) << 16);
}

// These two round to the nearest, and a tie to the even one.
inline std::uint16_t to_bf16(float number) {
  const auto bits = std::bit_cast<std::uint32_t>(number);
  const bool is_nan = (bits & 0x7fffffffU) > 0x7f800000U;
  return is_nan ? bits >> 16 | 0x40U : (bits + 0x7fffU + (bits >> 16 & 1U)) >> 16;
}

inline std::uint16_t to_fp16(float number) {
  constexpr auto kLeastNormal = std::bit_cast<std::uint32_t>(0x1p-14F);
  constexpr auto kTooLarge = std::bit_cast<std::uint32_t>(0x1p16F);
  constexpr std::uint32_t kRebias = 112U << 23;
  const auto bits = std::bit_cast<std::uint32_t>(number);
  const std::uint32_t magnitude = bits & 0x7fffffffU;
  // Beside 0.5, a float's last place is that of a subnormal fp16, so the sum does the rounding.
  const std::uint32_t subnormal =
      std::bit_cast<std::uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) & 0x7ffU;
  const std::uint32_t normal = (magnitude - kRebias + 0xfffU + (magnitude >> 13 & 1U)) >> 13;
  const std::uint32_t beyond = magnitude > 0x7f800000U ? 0x7e00U : 0x7c00U;
  const std::uint32_t rounded = magnitude < kLeastNormal ? subnormal : normal;
  return (magnitude >= kTooLarge ? beyond : rounded) | (bits >> 16 & 0x8000U);
}

}  // namespace shardkeep
