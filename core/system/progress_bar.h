// A progress bar on standard error, which is drawn only if that is a terminal.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>

namespace shardkeep {

// How far some work is.
struct WorkDone {
  std::uint64_t bytes = 0;
  std::uint64_t of = 0;

  int percent() const { return bytes >= of ? 100 : static_cast<int>(100.0 * bytes / of); }
};

// For one thread. It leaves nothing on the screen.
class ProgressBar {
 public:
  // What a trainer waits for gets a bar only once it has taken this long.
  static constexpr std::chrono::milliseconds kLongWait{1000};

  explicit ProgressBar(bool is_wanted, std::chrono::milliseconds delay = kLongWait);
  ~ProgressBar();
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;

  bool is_due();
  void show(std::string_view label, WorkDone work);

  // For any thread, before it prints a line.
  static void make_room();

 private:
  bool is_wanted_;
  const std::chrono::steady_clock::time_point due_;
  std::string label_;
  int percent_ = -1;  // until it is drawn
};

}  // namespace shardkeep
