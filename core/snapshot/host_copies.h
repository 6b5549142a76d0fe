// Copies into the pool that several threads make, since one alone cannot fill the memory's bus.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

namespace shardkeep {

// For a rank whose trainer waits meanwhile, and so leaves its share of the host's cores idle.
std::size_t count_spare_cores(int ranks_on_host);

class HostCopies {
 public:
  explicit HostCopies(std::size_t helpers = 0) : helpers_(helpers) {}

  // The bytes may arrive as late as in `finish`.
  void add(std::byte* to, std::span<const std::byte> from);
  // Whether more would make it no cheaper to share them out.
  bool are_enough() const;
  void finish();

 private:
  struct Copy {
    std::byte* to;
    std::span<const std::byte> from;
  };

  std::size_t helpers_;
  std::vector<Copy> copies_;
  std::size_t bytes_ = 0;
};

}  // namespace shardkeep
