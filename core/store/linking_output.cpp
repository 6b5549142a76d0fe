#include "store/linking_output.h"

#include <algorithm>
#include <cstring>

#include "base/error.h"

namespace shardkeep {

LinkingOutput::LinkingOutput(FileSystem& files, Path path, std::uint64_t bytes,
                             const std::optional<Path>& earlier)
    : files_(files), path_(std::move(path)) {
  try {
    if (earlier) earlier_ = files.open(*earlier);
  } catch (const Error&) {
    earlier_.reset();  // it was pruned, or never had this part
  }
  if (!earlier_ || earlier_->size() != bytes) start_writing();
}

void LinkingOutput::append(const std::byte* data, std::size_t bytes) {
  if (!output_ && !matches_earlier(data, bytes)) start_writing();
  if (output_) output_->write(position_, data, bytes);
  position_ += bytes;
}

void LinkingOutput::finish() {
  if (!output_ && earlier_->link(path_)) return;
  if (!output_) start_writing();
  output_->finish();
}

bool LinkingOutput::matches_earlier(const std::byte* data, std::size_t bytes) {
  scratch_.resize(std::max(scratch_.size(), bytes));
  try {
    earlier_->read(position_, scratch_.data(), bytes);
  } catch (const Error&) {
    return false;
  }
  return std::memcmp(scratch_.data(), data, bytes) == 0;
}

void LinkingOutput::start_writing() {
  output_ = files_.create(path_);
  for (std::uint64_t done = 0; done < position_; done += scratch_.size()) {
    const std::size_t bytes = std::min<std::uint64_t>(scratch_.size(), position_ - done);
    earlier_->read(done, scratch_.data(), bytes);
    output_->write(done, scratch_.data(), bytes);
  }
  earlier_.reset();
}

}  // namespace shardkeep
