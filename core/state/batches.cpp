#include "state/batches.h"

#include <algorithm>

#include "state/copy.h"

namespace shardkeep {
namespace {

// A larger view is worth round trips of its own, which spare it a copy on the host.
constexpr std::size_t kMaxBatchedBytes = Device::kTransitBytes / 4;

bool is_batched(const View& view) {
  return view.device != nullptr && extent_of(view) <= kMaxBatchedBytes;
}

// Whether it is packed in some order of its dimensions.
bool has_no_gaps(const View& view) {
  std::vector<std::pair<std::int64_t, std::int64_t>> axes;
  for (std::size_t d = 0; d < view.strides.size(); ++d) {
    if (view.box.sizes[d] != 1) axes.emplace_back(view.strides[d], view.box.sizes[d]);
  }
  std::ranges::sort(axes);
  std::int64_t expected = 1;
  for (const auto& [stride, size] : axes) {
    if (stride != expected) return false;
    expected *= size;
  }
  return true;
}

View on_host_at(std::byte* data, View view) {
  view.data = data;
  view.device = nullptr;
  return view;
}

}  // namespace

const View& BatchedReader::next() {
  const View& view = *views_.at(next_);
  if (is_batched(view) && next_ >= fetched_) fetch();
  ++next_;
  if (!is_batched(view)) return view;
  copy_ = on_host_at(batch_.data() + offset_, view);
  offset_ += extent_of(view);
  return copy_;
}

void BatchedReader::fetch() {
  Device* const device = views_[next_]->device;
  std::vector<DeviceSpan> sources;
  std::size_t bytes = 0;
  for (fetched_ = next_; fetched_ < views_.size(); ++fetched_) {
    const View& view = *views_[fetched_];
    if (!is_batched(view)) continue;
    const std::size_t extent = extent_of(view);
    if (view.device != device || bytes + extent > Device::kTransitBytes) break;
    sources.push_back({view.data, extent});
    bytes += extent;
  }
  batch_.resize(bytes);
  offset_ = 0;
  device->read_batch(sources, batch_.data());
}

void BatchedWriter::fill(const View& to, const std::function<void(const View&)>& fill) {
  if (!is_batched(to) || !has_no_gaps(to)) return fill_view(to, fill);
  const std::size_t bytes = to.bytes();
  if (to.device != device_ || batch_.size() + bytes > Device::kTransitBytes) flush();
  device_ = to.device;
  targets_.push_back({to.data, bytes});
  batch_.resize(batch_.size() + bytes);
  fill(on_host_at(batch_.data() + batch_.size() - bytes, to));
}

void BatchedWriter::flush() {
  if (!targets_.empty()) device_->write_batch(targets_, batch_.data());
  targets_.clear();
  batch_.clear();
}

}  // namespace shardkeep
