#include "system/progress_bar.h"

#include <unistd.h>

#include <atomic>
#include <cstdio>

#include "base/text.h"

namespace shardkeep {
namespace {

constexpr int kBarWidth = 25;

std::atomic<bool> is_bar_on_screen = false;

}  // namespace

ProgressBar::ProgressBar(bool is_wanted, std::chrono::milliseconds delay)
    : is_wanted_(is_wanted), due_(std::chrono::steady_clock::now() + delay) {}

ProgressBar::~ProgressBar() {
  if (percent_ >= 0) make_room();
}

bool ProgressBar::is_due() {
  if (!is_wanted_ || percent_ >= 0) return is_wanted_;
  if (std::chrono::steady_clock::now() < due_) return false;
  return is_wanted_ = ::isatty(STDERR_FILENO) != 0;
}

void ProgressBar::show(std::string_view label, WorkDone work) {
  if (!is_due()) return;
  if (is_bar_on_screen.exchange(true) && percent_ == work.percent() && label_ == label) return;
  percent_ = work.percent();
  label_ = label;
  // Within 80 columns, since a line that wraps cannot be drawn over.
  const std::string line = fmt::format("\r{:.34} [{:{}}] {:3}% of {}\x1b[K", label,
                                       std::string(percent_ * kBarWidth / 100, '#'), kBarWidth,
                                       percent_, show_bytes(work.of));
  std::fputs(line.c_str(), stderr);
}

void ProgressBar::make_room() {
  if (is_bar_on_screen.exchange(false)) std::fputs("\r\x1b[K", stderr);
}

}  // namespace shardkeep
