#include "numbers/cast.h"

#include <cmath>
#include <limits>

#include "numbers/floats.h"

namespace shardkeep {
namespace {

// Of the two floats around a double that is none, the odd one. A second rounding, to fewer bits,
// then gives what a single one would.
float round_to_odd(double number) {
  const auto nearest = static_cast<float>(number);
  if (nearest == number || std::isnan(number)) return nearest;
  const std::uint32_t overshoots = std::abs(nearest) > std::abs(number) ? 1 : 0;
  return std::bit_cast<float>((std::bit_cast<std::uint32_t>(nearest) - overshoots) | 1U);
}

float round_to_odd(float number) { return number; }

template <typename Read, typename Round, typename Bits>
std::int64_t round_each(const Read& read, std::int64_t count, const Round& round, Bits infinity,
                        std::byte* result) {
  constexpr Bits kMagnitude = std::numeric_limits<Bits>::max() >> 1;
  std::int64_t overflows = 0;
  for (std::int64_t i = 0; i < count; ++i) {
    const auto number = read(i);
    const Bits rounded = round(number);
    overflows += static_cast<int>((rounded & kMagnitude) == infinity) & std::isfinite(number);
    std::memcpy(result + i * sizeof rounded, &rounded, sizeof rounded);
  }
  return overflows;
}

template <typename Read>
std::int64_t round_all(const Read& read, std::int64_t count, const DType& to, std::byte* result) {
  if (to.name == "F64") {
    const auto widen = [](auto one) { return std::bit_cast<std::uint64_t>(double(one)); };
    return round_each(read, count, widen, widen(HUGE_VAL), result);
  }
  if (to.name == "F32") {
    const auto round = [](auto one) { return std::bit_cast<std::uint32_t>(float(one)); };
    return round_each(read, count, round, round(HUGE_VALF), result);
  }
  if (to.name == "BF16") {
    const auto round = [](auto one) { return to_bf16(round_to_odd(one)); };
    return round_each(read, count, round, round(HUGE_VALF), result);
  }
  const auto round = [](auto one) { return to_fp16(round_to_odd(one)); };
  return round_each(read, count, round, round(HUGE_VALF), result);
}

}  // namespace

bool is_castable(const DType& dtype) {
  return dtype.name == "F64" || dtype.name == "F32" || dtype.name == "BF16" || dtype.name == "F16";
}

std::int64_t cast_numbers(const DType& from, const std::byte* numbers, std::int64_t count,
                          const DType& to, std::byte* result) {
  const auto cast = [&](const auto& read) { return round_all(read, count, to, result); };
  if (from.name == "F64") return cast([=](auto i) { return load_number<double>(numbers, i); });
  if (from.name == "F32") return cast([=](auto i) { return load_number<float>(numbers, i); });
  const auto bits = [=](auto i) { return load_number<std::uint16_t>(numbers, i); };
  if (from.name == "BF16") return cast([=](auto i) { return from_bf16(bits(i)); });
  return cast([=](auto i) { return from_fp16(bits(i)); });
}

}  // namespace shardkeep
