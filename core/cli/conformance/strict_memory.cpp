#include "cli/conformance/strict_memory.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "cli/conformance/isolation.h"
#include "numbers/floats.h"
#include "shardkeep/box.hpp"
#include "shardkeep/dtype.hpp"
#include "training/checked_lender.h"

namespace shardkeep::conformance {

float round_to(std::string_view dtype, float value) {
  if (dtype == "BF16") return from_bf16(to_bf16(value));
  if (dtype == "F16") return from_fp16(to_fp16(value));
  return dtype == "I8" ? std::clamp(std::trunc(value), -128.F, 127.F) : value;
}

std::uint64_t StrictMemory::allocate(const char* dtype, std::int64_t count) {
  if (dtype == nullptr || find_dtype(dtype) == nullptr || count < 0) {
    fail_check("it allocates {} elements of dtype '{}'", count, dtype != nullptr ? dtype : "NULL");
  }
  buffers_.push_back({dtype, Numbers(count)});
  return buffers_.size();
}

void StrictMemory::set_resident(std::uint64_t buffer, bool resident) {
  Buffer& changed = buffer_at(buffer, "the argument of set_resident");
  if (changed.resident && !resident) {
    check_usable({buffer, 0, std::ssize(changed.numbers)}, "the memory that it frees");
    changed.numbers.assign(changed.numbers.size(), std::numeric_limits<float>::quiet_NaN());
  }
  changed.resident = resident;
}

const std::string& StrictMemory::dtype_of(const sk_span& span, const std::string& use) {
  return buffer_at(span.buffer, use).dtype;
}

Numbers StrictMemory::read(const sk_span& span, const std::string& use) {
  check_usable(span, use);
  const auto first = buffer_at(span.buffer, use).numbers.begin() + span.offset;
  return {first, first + span.count};
}

void StrictMemory::write(const sk_span& span, const Numbers& numbers, const std::string& use) {
  check_usable(span, use);
  Buffer& buffer = buffer_at(span.buffer, use);
  for (std::int64_t i = 0; i < span.count; ++i) {
    buffer.numbers[span.offset + i] = round_to(buffer.dtype, numbers.at(i));
  }
}

void StrictMemory::check_usable(const sk_span& span, const std::string& use) {
  const Buffer& buffer = buffer_at(span.buffer, use);
  if (!contains(Box::whole({std::ssize(buffer.numbers)}), {{span.offset}, {span.count}})) {
    fail_check("{} is out of range: {} elements from {} on, in a buffer of {}", use, span.count,
               span.offset, buffer.numbers.size());
  }
  if (!buffer.resident && span.count > 0) {
    fail_check("{} is in buffer {}, which is not resident", use, span.buffer);
  }
  for (const Reservation& reservation : reservations_) {
    if (!overlap(reservation.span, span)) continue;
    fail_check("{} still belongs to {}, which has not been waited for", use,
               reservation.collective);
  }
}

void StrictMemory::scale(const sk_span& span, double factor) {
  const std::string use = "the span that it scales";
  Numbers numbers = read(span, use);
  for (float& number : numbers) number *= static_cast<float>(factor);
  write(span, numbers, use);
}

void StrictMemory::add(const sk_span& to, const sk_span& from, double factor) {
  const std::string use = "the target of an addition";
  const Numbers added = read(from, "the source of an addition");
  Numbers sums = read(to, use);
  for (std::size_t i = 0; i < sums.size(); ++i) sums[i] += static_cast<float>(factor) * added[i];
  write(to, sums, use);
}

void StrictMemory::quantize(const sk_span& codes, const sk_span& scales, const sk_span& from) {
  Numbers numbers = read(from, "the span of quantized numbers");
  Numbers steps(scales.count);
  const auto step_of = [&](std::size_t i) -> float& {
    return steps[i / (from.count / scales.count)];
  };
  for (std::size_t i = 0; i < numbers.size(); ++i) {
    const float step = std::abs(numbers[i]) / 127;
    if (step > step_of(i) || std::isnan(step)) step_of(i) = step;
  }
  for (std::size_t i = 0; i < numbers.size(); ++i) {
    const float code = std::nearbyint(numbers[i] / step_of(i));
    numbers[i] = std::isnan(code) ? 0 : code;
  }
  write(codes, numbers, "the span of codes");
  write(scales, steps, "the span of scales");
}

void StrictMemory::dequantize(const sk_span& to, const sk_span& codes, const sk_span& scales) {
  Numbers numbers = read(codes, "the span of codes");
  const Numbers steps = read(scales, "the span of scales");
  for (std::size_t i = 0; i < numbers.size(); ++i)
    numbers[i] *= steps[i / (to.count / scales.count)];
  write(to, numbers, "the span of quantized numbers");
}

void StrictMemory::reserve(const sk_span& span, std::uint64_t work, const char* collective) {
  reservations_.push_back({span, work, collective});
}

void StrictMemory::release(std::uint64_t work) {
  std::erase_if(reservations_, [&](const Reservation& one) { return one.work == work; });
}

StrictMemory::Buffer& StrictMemory::buffer_at(std::uint64_t buffer, const std::string& use) {
  if (buffer == 0 || buffer > buffers_.size()) {
    fail_check("{} is in buffer {}, which was never allocated", use, buffer);
  }
  return buffers_[buffer - 1];
}

}  // namespace shardkeep::conformance
