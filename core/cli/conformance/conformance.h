// The conformance run behind `shardkeep check-plugin`. docs/reference/plugin-api.md describes each
// check.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "config/config.h"

namespace shardkeep::conformance {

struct PluginUnderTest {
  Path file;
  Path url;  // for a store: a place that the checks may write in
  std::vector<Option> options;
  std::vector<int> rank_counts;
  double timeout_seconds = 0;     // for each check
  std::vector<std::string> only;  // checks; none means all
};

enum class Outcome { kPassed, kSkipped, kFailed };

struct Verdict {
  Outcome outcome = Outcome::kPassed;
  std::string detail;
};

struct Check {
  const char* name;
  std::function<Verdict(const PluginUnderTest&)> run;
  bool is_needed_by_the_rest = false;
};

// Reports each check as it ends. No code of the plugin runs in this process, which must have one
// thread. Throws on an unknown check, and if the plugin refuses the subject's options.
void check_plugin(const PluginUnderTest& subject,
                  const std::function<void(const char* check, const Verdict&)>& report);

}  // namespace shardkeep::conformance
