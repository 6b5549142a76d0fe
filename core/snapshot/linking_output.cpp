#include "snapshot/linking_output.h"

#include <cstring>

#include "base/error.h"

namespace shardkeep {

LinkingOutput::LinkingOutput(Files& files, Path path, std::uint64_t bytes,
                             const std::optional<Path>& earlier, std::function<void()> on_progress,
                             Matches matches)
    : files_(files),
      path_(std::move(path)),
      on_progress_(std::move(on_progress)),
      matches_(std::move(matches)) {
  try {
    // A link to a symbolic link would leave the new checkpoint's bytes outside it.
    const std::optional<FileStatus> status = earlier ? files.status(*earlier) : std::nullopt;
    if (earlier && status && !status->is_link) earlier_ = files.open_known(*earlier, *status);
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
  if (!output_) {
    // Whoever put the earlier file there, such as cp, may not have synced it.
    if (earlier_->link(path_)) return files_.sync_file(path_);
    if (!matches_) files_.remove(path_);  // NFS can report a failure for a link that it made
    start_writing();
  }
  output_->finish();
}

bool LinkingOutput::matches_earlier(const std::byte* data, std::size_t bytes) {
  if (matches_) return matches_(*earlier_);
  bool matches = true;
  try {
    earlier_->scan(position_, bytes, [&](std::span<const std::byte> run) {
      matches = matches && std::memcmp(run.data(), data, run.size()) == 0;
      data += run.size();
    });
  } catch (const Error&) {
    return false;
  }
  return matches;
}

void LinkingOutput::start_writing() {
  output_ = files_.create(path_);
  std::uint64_t done = 0;
  const auto write = [&](std::span<const std::byte> run) {
    output_->write(done, run.data(), run.size());
    done += run.size();
    on_progress_();
  };
  if (position_ > 0) earlier_->scan(0, position_, write);
  earlier_.reset();
}

}  // namespace shardkeep
