// Copies of many small views on a device, so that round trips grow with their bytes and not with
// their number.
#pragma once

#include <cstddef>
#include <functional>
#include <vector>

#include "state/state.h"

namespace shardkeep {

// Borrows the views, on which their devices must have done their work.
class BatchedReader {
 public:
  explicit BatchedReader(std::vector<const View*> views) : views_(std::move(views)) {}

  // Each view in turn: a copy on the host if it is a small one on a device, or else itself. It
  // lasts until the next call.
  const View& next();

 private:
  void fetch();

  const std::vector<const View*> views_;
  std::size_t next_ = 0;
  std::size_t fetched_ = 0;  // the batch ends before this view
  std::size_t offset_ = 0;   // of the next copy in it
  std::vector<std::byte> batch_;
  View copy_;
};

// Destroying it drops what has not been sent.
class BatchedWriter {
 public:
  // As fill_view, but the elements may arrive as late as in `flush`.
  void fill(const View& to, const std::function<void(const View& part)>& fill);
  void flush();

 private:
  Device* device_ = nullptr;
  std::vector<DeviceSpan> targets_;
  std::vector<std::byte> batch_;
};

}  // namespace shardkeep
