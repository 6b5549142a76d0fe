#include "cli/conformance/conformance.h"

#include <algorithm>
#include <array>

#include "cli/conformance/checks.h"
#include "cli/conformance/isolation.h"

namespace shardkeep::conformance {
namespace {

struct Check {
  const char* name;
  Verdict (*run)(const Candidate&);
  bool is_needed_by_the_rest = false;
};

constexpr std::array kChecks{
    Check{"loading", check_loading, true},
    Check{"exports", check_exports},
    Check{"creation", check_creation, true},
    Check{"options", check_options},
    Check{"coverage", check_coverage},
    Check{"uneven_shards", check_uneven_shards},
    Check{"empty_shards", check_empty_shards},
    Check{"determinism", check_determinism},
    Check{"reshard", check_reshard},
    Check{"gradients", check_gradients},
    Check{"accumulation", check_accumulation},
    Check{"skipped_units", check_skipped_units},
    Check{"repeated_units", check_repeated_units},
    Check{"evaluation", check_evaluation},
    Check{"narrow_compute", check_narrow_compute},
    Check{"resume", check_resume},
};

void check_names(const Names& chosen) {
  Names known;
  for (const Check& check : kChecks) known.emplace_back(check.name);
  for (const std::string& name : chosen) {
    if (std::count(known.begin(), known.end(), name) > 0) continue;
    throw Error(SK_ERROR_CALL, "there is no check '{}'; there are {}", name,
                list_names(known, known.size()));
  }
}

}  // namespace

void check_plugin(const PluginUnderTest& subject,
                  const std::function<void(const char* check, const Verdict&)>& report) {
  const Names& only = subject.only;
  check_names(only);
  const char* obstacle = nullptr;
  for (const Check& check : kChecks) {
    const bool is_chosen = only.empty() || std::count(only.begin(), only.end(), check.name) > 0;
    if (!is_chosen && !check.is_needed_by_the_rest) continue;
    if (obstacle != nullptr) {
      report(check.name, {Outcome::kSkipped, fmt::format("not run, since '{}' failed", obstacle)});
      continue;
    }
    const auto [verdict, ending] =
        run_isolated([&] { return check.run(Candidate(subject)); }, subject.timeout_seconds);
    if (ending == Ending::kWrongCall) throw Error(SK_ERROR_CONFIG, "{}", verdict.detail);
    report(check.name, verdict);
    // The same hang would cost each later check its whole deadline.
    const bool stops = check.is_needed_by_the_rest || ending == Ending::kTimedOut;
    if (verdict.outcome == Outcome::kFailed && stops) obstacle = check.name;
  }
}

}  // namespace shardkeep::conformance
