// A private copy of what a rank needs from a source that it cannot keep from being removed.
#pragma once

#include <span>
#include <vector>

#include "reading/tensor_source.h"

namespace shardkeep {

class Spool {
 public:
  // In `room` if they fit, and otherwise in a temporary file. Throws if that has no room either.
  Spool(std::span<const WantedBox> reads, const Fetcher::Room& room);

  // Where the read of that number is kept.
  const View& operator[](std::size_t read) const { return views_[read]; }

 private:
  Blocks memory_;
  std::vector<View> views_;
};

}  // namespace shardkeep
