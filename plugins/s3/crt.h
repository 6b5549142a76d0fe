// AWS's Common Runtime, in C++'s terms.
#pragma once

#include <aws/common/byte_buf.h>
#include <aws/common/error.h>
#include <aws/common/string.h>

#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>

#include "shardkeep/types.h"

namespace s3 {

struct Failure : std::runtime_error {
  explicit Failure(const std::string& message, std::uint32_t code = SK_ERROR_IO)
      : std::runtime_error(message), code(code) {}
  std::uint32_t code;
};

inline aws_allocator* allocator() { return aws_default_allocator(); }

inline aws_byte_cursor cursor_of(std::string_view text) {
  return aws_byte_cursor_from_array(text.data(), text.size());
}

inline std::string text_of(aws_byte_cursor cursor) {
  return {reinterpret_cast<const char*>(cursor.ptr), cursor.len};
}

// Takes over what the runtime has just made.
template <typename T, typename Release>
std::shared_ptr<T> own(T* made, Release release) {
  if (made == nullptr) throw Failure(aws_error_str(aws_last_error()));
  return {made, release};
}

inline std::shared_ptr<aws_string> string_of(const std::string& text) {
  return own(aws_string_new_from_c_str(allocator(), text.c_str()), aws_string_destroy);
}

}  // namespace s3
