// The keeper's gates, for a lender's groups. A failure throws a std::runtime_error.
#pragma once

#include <cstdint>
#include <string>

#include "shardkeep/gate.h"

namespace shardkeep::nccl {

class Gates {
 public:
  Gates() = default;  // gives only null gates
  Gates(sk_keeper* keeper, std::string name, double seconds);

  // Of `size` ranks that are `stride` apart. Its members ask in one order. Null for one rank.
  sk_gate* add(std::uint32_t first, std::uint32_t size, std::uint32_t stride);
  // Returns once the collective may be queued, which for a null gate is at once.
  void pass(sk_gate* gate, const char* collective) const;

 private:
  sk_keeper* keeper_ = nullptr;
  std::string name_;
  double seconds_ = 0;
  int groups_ = 0;
};

}  // namespace shardkeep::nccl
