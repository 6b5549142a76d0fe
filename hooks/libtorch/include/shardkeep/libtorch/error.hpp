#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

#include "shardkeep/types.h"

namespace shardkeep {

class Error : public std::runtime_error {
 public:
  explicit Error(const std::string& message, std::uint32_t code = SK_ERROR_CALL)
      : std::runtime_error(message), code_(code) {}

  // One of SK_ERROR_*.
  std::uint32_t code() const { return code_; }

 private:
  std::uint32_t code_;
};

}  // namespace shardkeep
