// One rank's lent buffers. A use that would be undefined on a device fails the check.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "shardkeep/lender.h"

namespace shardkeep::conformance {

// A strategy sees no bytes, so floats stand for every dtype. NaN is a value that was lost.
using Numbers = std::vector<float>;

// To a 16-bit float or to I8; any other dtype keeps the value.
float round_to(std::string_view dtype, float value);

// `use` names the access in a failure, as in "the source of a copy".
class StrictMemory {
 public:
  std::uint64_t allocate(const char* dtype, std::int64_t count);
  void set_resident(std::uint64_t buffer, bool resident);

  const std::string& dtype_of(const sk_span& span, const std::string& use);
  Numbers read(const sk_span& span, const std::string& use);
  void write(const sk_span& span, const Numbers& numbers, const std::string& use);
  // Fails unless the span could be read and written now.
  void check_usable(const sk_span& span, const std::string& use);

  // The arithmetic of lender.h. Core has checked the arguments.
  void scale(const sk_span& span, double factor);
  void add(const sk_span& to, const sk_span& from, double factor);
  void quantize(const sk_span& codes, const sk_span& scales, const sk_span& from);
  void dequantize(const sk_span& to, const sk_span& codes, const sk_span& scales);

  // Until it is released, nothing may touch the span.
  void reserve(const sk_span& span, std::uint64_t work, const char* collective);
  void release(std::uint64_t work);

 private:
  struct Buffer {
    std::string dtype;
    Numbers numbers;
    bool resident = true;
  };

  struct Reservation {
    sk_span span;
    std::uint64_t work;
    const char* collective;
  };

  Buffer& buffer_at(std::uint64_t buffer, const std::string& use);

  std::vector<Buffer> buffers_;
  std::vector<Reservation> reservations_;
};

}  // namespace shardkeep::conformance
