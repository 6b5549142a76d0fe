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
  // With its length, so that two in a row cannot run together.
  template <typename Range>
  void add_field(const Range& items) {
    const std::size_t bytes = items.size() * sizeof *items.data();
    add(&bytes, sizeof bytes);
    add(items.data(), bytes);
  }

  std::uint64_t value() const;
  // As checkpoints spell it: "xxh3:" and 16 hex digits.
  std::string text() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

// The same for bytes that are all at hand.
std::uint64_t hash_of(std::string_view bytes);

}  // namespace shardkeep
