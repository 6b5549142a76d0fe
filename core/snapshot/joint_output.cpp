#include "snapshot/joint_output.h"

namespace shardkeep {

JointOutput::JointOutput(Files& files, Path path, std::span<const FileRun> runs)
    : files_(files), path_(std::move(path)), runs_(runs), file_(files.create_jointly(path_)) {}

void JointOutput::append(std::span<const std::byte> bytes) {
  sum_.add(bytes.data(), bytes.size());
  while (!bytes.empty()) {
    const FileRun& run = runs_[run_];
    const std::size_t count = std::min(bytes.size(), run.bytes - done_);
    file_->write(run.offset + done_, bytes.data(), count);
    bytes = bytes.subspan(count);
    if ((done_ += count) < run.bytes) continue;
    ++run_;
    done_ = 0;
  }
}

void JointOutput::check_kept(const std::function<void()>& attend) const {
  const std::unique_ptr<InputFile> input = files_.open(path_);
  Checksum found;
  for (const FileRun& run : runs_) {
    input->scan(run.offset, run.bytes, [&](auto bytes) {
      found.add(bytes.data(), bytes.size());
      attend();
    });
  }
  if (found.value() == sum_.value()) return;
  throw Error(SK_ERROR_IO,
              "{} has lost bytes, so this file system cannot take one file from several hosts; set "
              "checkpoint.joint_files = false",
              path_.filename().string());
}

}  // namespace shardkeep
