// Runs a check in a child process, so that a plugin's crash or hang is a verdict like any other.
#pragma once

#include <cstddef>
#include <exception>
#include <functional>
#include <string>

#include "base/error.h"
#include "cli/conformance/conformance.h"

namespace shardkeep::conformance {

enum class Ending { kJudged, kTimedOut, kWrongCall };

struct IsolatedRun {
  Verdict verdict;
  Ending ending = Ending::kJudged;
};

// What the child prints goes to standard error.
IsolatedRun run_isolated(const std::function<Verdict()>& check, double timeout_seconds);

// The rest is for the child, in which one thread runs at a time.

// Says what this thread is doing. The reason for a failure starts with all that are open, and with
// those that an exception has closed on its way up.
class Activity {
 public:
  explicit Activity(const std::string& label);
  ~Activity();
  Activity(const Activity&) = delete;
  Activity& operator=(const Activity&) = delete;

  static const std::string& trail();
  // For a thread that goes on after another has run.
  static void resume();

 private:
  const std::size_t outer_length_;
  const int exceptions_before_ = std::uncaught_exceptions();
};

// Ends the process, since a plugin could swallow an error, and other ranks may be in its code.
[[noreturn]] void end_check(const Verdict& verdict, Ending ending);

[[noreturn]] void fail_check(const std::string& reason);

template <typename First, typename... Rest>
[[noreturn]] void fail_check(fmt::format_string<First, Rest...> format, First&& first,
                             Rest&&... rest) {
  fail_check(fmt::format(format, std::forward<First>(first), std::forward<Rest>(rest)...));
}

}  // namespace shardkeep::conformance
