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
  if (!line_.empty()) make_room();
}

bool ProgressBar::is_due() const {
  return is_wanted_ && std::chrono::steady_clock::now() >= due_ &&
         (!line_.empty() || ::isatty(STDERR_FILENO) != 0);
}

void ProgressBar::show(std::string_view label, WorkDone work) {
  if (!is_due()) return;
  // Within 80 columns, since a line that wraps cannot be drawn over.
  std::string line = fmt::format("\r{:.34} [{:{}}] {:3}% of {}\x1b[K", label,
                                 std::string(work.percent() * kBarWidth / 100, '#'), kBarWidth,
                                 work.percent(), show_bytes(work.of));
  if (is_bar_on_screen.exchange(true) && line == line_) return;
  line_ = std::move(line);
  std::fputs(line_.c_str(), stderr);
}

void ProgressBar::make_room() {
  if (is_bar_on_screen.exchange(false)) std::fputs("\r\x1b[K", stderr);
}

}  // namespace shardkeep
