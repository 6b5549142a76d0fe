// How far apart two tensors are, taken a run of elements at a time.
#pragma once

#include <cstddef>
#include <cstdint>

#include "shardkeep/dtype.hpp"

namespace shardkeep {

// Whether their elements hold as many numbers. A complex one holds two, and so does one of F4.
bool are_comparable(const DType& first, const DType& second);

// All NaNs count as one value, and 0 and -0 as two. Sizes are taken over the finite pairs.
class Distance {
 public:
  Distance(const DType& first, const DType& second) : first_(first), second_(second) {}

  void add(const std::byte* first, const std::byte* second, std::int64_t elements);

  std::int64_t numbers() const { return numbers_; }
  std::int64_t differing() const { return differing_; }
  // The differing pairs that have a NaN or an infinity.
  std::int64_t not_finite() const { return not_finite_; }
  double largest() const { return static_cast<double>(largest_); }
  // The L2 norm of the difference, over that of the first. Infinite if only the first is all zeros.
  double relative() const;

 private:
  template <typename Real>
  void add_as(const std::byte* first, const std::byte* second, std::int64_t count);

  const DType first_;
  const DType second_;
  std::int64_t numbers_ = 0;
  std::int64_t differing_ = 0;
  std::int64_t not_finite_ = 0;
  long double largest_ = 0;
  long double first_squares_ = 0;
  long double difference_squares_ = 0;
};

}  // namespace shardkeep
