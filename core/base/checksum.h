#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

namespace shardkeep {

// 64-bit XXH3 of a stream of bytes.
class Checksum {
 public:
  Checksum();
  ~Checksum();

  void add(const void* data, std::size_t bytes);
  void add(std::string_view bytes) { add(bytes.data(), bytes.size()); }

  std::uint64_t value() const;
  // As checkpoints spell it: "xxh3:" and 16 hex digits.
  std::string text() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace shardkeep
