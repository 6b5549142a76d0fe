// A command's progress, which is measured in the bytes that it reads.
#pragma once

#include <cstdint>
#include <string>

#include "bucket/url_files.h"
#include "system/progress_bar.h"
#include "system/signals.h"

namespace shardkeep {

// For as long as it lives, it shows a bar if standard error is a terminal. SIGINT and SIGTERM then
// make the next read throw an Error with SK_ERROR_INTERRUPTED, so that staged files are removed.
// One at a time.
class Progress {
 public:
  Progress(std::string label, std::uint64_t bytes);
  ~Progress();
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;

  static void note_read(std::uint64_t bytes);
  // The one that has interrupted a command, or 0.
  static int signal() { return signal_; }

 private:
  static inline Progress* current_ = nullptr;
  static inline int signal_ = 0;

  const std::string label_;
  WorkDone work_;
  ProgressBar bar_{true, {}};
  SignalCatcher catcher_{{SIGINT, SIGTERM}};
};

// Every folder and URL, with each read counted as progress. Call the first before the others.
void find_url_settings_by(std::function<UrlSettings()> find);
Store& metered_store();
inline Files& metered_files() { return metered_store().files(); }

}  // namespace shardkeep
