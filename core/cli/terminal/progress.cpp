#include "cli/terminal/progress.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include "base/error.h"
#include "base/text.h"
#include "io/forwarding.h"

namespace shardkeep {
namespace {

constexpr int kBarWidth = 30;

class MeteredInput final : public ForwardingInput {
 public:
  using ForwardingInput::ForwardingInput;

  void read(std::uint64_t offset, void* data, std::size_t bytes) override {
    ForwardingInput::read(offset, data, bytes);
    Progress::note_read(bytes);
  }

  void scan(std::uint64_t offset, std::uint64_t bytes, const Visit& visit) override {
    ForwardingInput::scan(offset, bytes, [&](std::span<const std::byte> run) {
      visit(run);
      Progress::note_read(run.size());
    });
  }
};

class MeteredFiles final : public ForwardingFiles {
 public:
  MeteredFiles() : ForwardingFiles(posix_file_system()) {}

  std::unique_ptr<InputFile> open(const Path& path) override {
    return std::make_unique<MeteredInput>(inner().open(path));
  }
};

}  // namespace

Progress::Progress(std::string label, std::uint64_t bytes)
    : label_(std::move(label)), bytes_(bytes), is_shown_(::isatty(STDERR_FILENO) != 0) {
  draw();
  current_ = this;
}

Progress::~Progress() {
  current_ = nullptr;
  if (is_shown_) std::fputs("\r\x1b[K", stderr);
}

void Progress::note_read(std::uint64_t bytes) {
  if (current_ == nullptr) return;
  current_->done_ += bytes;
  current_->draw();
  if (const std::optional<int> signal = current_->catcher_.take()) {
    signal_ = *signal;
    throw Error(SK_ERROR_INTERRUPTED, "interrupted while {}", current_->label_);
  }
}

void Progress::draw() {
  const int percent = done_ >= bytes_ ? 100 : static_cast<int>(100.0 * done_ / bytes_);
  if (!is_shown_ || std::exchange(percent_, percent) == percent) return;
  const std::string bar(percent * kBarWidth / 100, '#');
  const std::string line =
      fmt::format("\r{} [{:{}}] {:3}% of {}", label_, bar, kBarWidth, percent, show_bytes(bytes_));
  std::fputs(line.c_str(), stderr);
}

FileSystem& metered_files() {
  static MeteredFiles files;
  return files;
}

Store& metered_store() {
  static PosixStore store(metered_files());
  return store;
}

}  // namespace shardkeep
