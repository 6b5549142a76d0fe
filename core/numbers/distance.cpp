#include "numbers/distance.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <span>

#include "numbers/floats.h"

namespace shardkeep {
namespace {

constexpr std::int64_t kBlockNumbers = 1024;

std::int64_t numbers_in_element(const DType& dtype) {
  return dtype.name == "C64" ? 2 : dtype.packed;
}

// Its numbers, or their squares, do not all fit in a double.
bool is_wide(const DType& dtype) { return dtype.bytes == 8 && dtype.name != "C64"; }

float from_small_float(unsigned bits, int exponent_bits, int fraction_bits, int bias) {
  const unsigned fraction = bits & ((1U << fraction_bits) - 1);
  const int exponent = static_cast<int>(bits >> fraction_bits) & ((1 << exponent_bits) - 1);
  const unsigned significand = exponent == 0 ? fraction : fraction | 1U << fraction_bits;
  const float magnitude =
      std::ldexp(static_cast<float>(significand), std::max(exponent, 1) - bias - fraction_bits);
  return (bits >> (exponent_bits + fraction_bits) & 1U) != 0 ? -magnitude : magnitude;
}

float from_float8(std::string_view name, unsigned bits) {
  if (name == "F8_E5M2") return from_fp16(bits << 8);
  if (name == "F8_E8M0") return bits == 0xff ? NAN : std::ldexp(1.0F, static_cast<int>(bits) - 127);
  if (name == "F8_E4M3") return (bits & 0x7fU) == 0x7f ? NAN : from_small_float(bits, 4, 3, 7);
  if (bits == 0x80) return NAN;
  return name == "F8_E4M3FNUZ" ? from_small_float(bits, 4, 3, 8) : from_small_float(bits, 5, 2, 16);
}

// `begin` counts numbers.
template <typename Real>
void decode_numbers(const DType& dtype, const std::byte* data, std::int64_t begin,
                    std::span<Real> result) {
  const auto decode = [&](const auto& read) {
    for (std::int64_t i = 0; i < std::ssize(result); ++i) result[i] = read(begin + i);
  };
  const auto decode_plain = [&](auto zero) {
    decode([&](auto i) { return load_number<decltype(zero)>(data, i); });
  };
  const auto half = [&](auto i) { return load_number<std::uint16_t>(data, i); };
  const auto byte = [&](auto i) { return load_number<std::uint8_t>(data, i); };
  const std::string_view name = dtype.name;
  if (name == "F32" || name == "C64") return decode_plain(float());
  if (name == "BF16") return decode([&](auto i) { return from_bf16(half(i)); });
  if (name == "F16") return decode([&](auto i) { return from_fp16(half(i)); });
  if (name == "F64") return decode_plain(double());
  if (name == "I64") return decode_plain(std::int64_t());
  if (name == "I32") return decode_plain(std::int32_t());
  if (name == "I16") return decode_plain(std::int16_t());
  if (name == "I8") return decode_plain(std::int8_t());
  if (name == "U64") return decode_plain(std::uint64_t());
  if (name == "U32") return decode_plain(std::uint32_t());
  if (name == "U16") return decode(half);
  if (name == "U8" || name == "BOOL") return decode(byte);
  if (name == "F4") {
    return decode([&](auto i) { return from_small_float(byte(i / 2) >> (i % 2 * 4), 2, 1, 1); });
  }
  decode([&](auto i) { return from_float8(name, byte(i)); });
}

}  // namespace

bool are_comparable(const DType& first, const DType& second) {
  return first == second || (numbers_in_element(first) == 1 && numbers_in_element(second) == 1);
}

void Distance::add(const std::byte* first, const std::byte* second, std::int64_t elements) {
  const std::int64_t count = elements * numbers_in_element(first_);
  numbers_ += count;
  is_wide(first_) || is_wide(second_) ? add_as<long double>(first, second, count)
                                      : add_as<double>(first, second, count);
}

template <typename Real>
void Distance::add_as(const std::byte* first, const std::byte* second, std::int64_t count) {
  std::array<Real, kBlockNumbers> olds;
  std::array<Real, kBlockNumbers> news;
  for (std::int64_t begin = 0; begin < count; begin += kBlockNumbers) {
    const std::size_t size = std::min(kBlockNumbers, count - begin);
    decode_numbers<Real>(first_, first, begin, {olds.data(), size});
    decode_numbers<Real>(second_, second, begin, {news.data(), size});
    Real largest = 0;
    Real first_squares = 0;
    Real difference_squares = 0;
    for (std::size_t i = 0; i < size; ++i) {
      const Real a = olds[i];
      const Real b = news[i];
      if (std::isfinite(a) && std::isfinite(b)) {
        differing_ += a != b || std::signbit(a) != std::signbit(b) ? 1 : 0;
        largest = std::max(largest, std::abs(a - b));
        first_squares += a * a;
        difference_squares += (a - b) * (a - b);
      } else if (a != b && !(std::isnan(a) && std::isnan(b))) {
        ++differing_;
        ++not_finite_;
      }
    }
    largest_ = std::max<long double>(largest_, largest);
    first_squares_ += first_squares;
    difference_squares_ += difference_squares;
  }
}

double Distance::relative() const {
  if (difference_squares_ == 0) return 0;
  return static_cast<double>(std::sqrt(difference_squares_ / first_squares_));
}

}  // namespace shardkeep
