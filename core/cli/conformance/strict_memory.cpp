#include "cli/conformance/strict_memory.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "cli/conformance/isolation.h"
#include "shardkeep/box.hpp"
#include "shardkeep/dtype.hpp"

namespace shardkeep::conformance {

float round_to(std::string_view dtype, float value) {
  if (dtype != "BF16" && dtype != "F16") return value;
  const int significant_bits = dtype == "BF16" ? 8 : 11;
  int exponent = 0;
  const float fraction = std::frexp(value, &exponent);
  return std::ldexp(std::nearbyint(std::ldexp(fraction, significant_bits)),
                    exponent - significant_bits);
}

bool overlap(const sk_span& a, const sk_span& b) {
  return a.buffer == b.buffer &&
         std::max(a.offset, b.offset) < std::min(a.offset + a.count, b.offset + b.count);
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
