#include "cli/conformance/conformance.h"

#include <algorithm>

#include "cli/conformance/checks.h"
#include "cli/conformance/isolation.h"
#include "cli/conformance/store_checks.h"
#include "io/shared_library.h"
#include "io/url.h"

namespace shardkeep::conformance {
namespace {

template <Verdict (*Run)(const Candidate&)>
Verdict on_candidate(const PluginUnderTest& subject) {
  return Run(Candidate(subject));
}

std::vector<Check> checks_of_a_strategy() {
  return {
      Check{"loading", on_candidate<check_loading>, true},
      Check{"exports", on_candidate<check_exports>},
      Check{"creation", on_candidate<check_creation>, true},
      Check{"options", on_candidate<check_options>},
      Check{"coverage", on_candidate<check_coverage>},
      Check{"uneven_shards", on_candidate<check_uneven_shards>},
      Check{"empty_shards", on_candidate<check_empty_shards>},
      Check{"determinism", on_candidate<check_determinism>},
      Check{"reshard", on_candidate<check_reshard>},
      Check{"gradients", on_candidate<check_gradients>},
      Check{"accumulation", on_candidate<check_accumulation>},
      Check{"skipped_units", on_candidate<check_skipped_units>},
      Check{"repeated_units", on_candidate<check_repeated_units>},
      Check{"evaluation", on_candidate<check_evaluation>},
      Check{"narrow_compute", on_candidate<check_narrow_compute>},
      Check{"hosts", on_candidate<check_hosts>},
      Check{"tolerance", on_candidate<check_tolerance>},
      Check{"replicas", on_candidate<check_replicas>},
      Check{"resume", on_candidate<check_resume>},
      Check{"own_state", on_candidate<check_own_state>},
  };
}

void check_names(const std::vector<Check>& checks, const Names& chosen) {
  Names known;
  for (const Check& check : checks) known.emplace_back(check.name);
  for (const std::string& name : chosen) {
    if (std::count(known.begin(), known.end(), name) > 0) continue;
    throw Error(SK_ERROR_CALL, "there is no check '{}'; there are {}", name,
                list_names(known, known.size()));
  }
}

}  // namespace

void check_plugin(const PluginUnderTest& given,
                  const std::function<void(const char* check, const Verdict&)>& report) {
  PluginUnderTest subject = given;
  const Names& only = subject.only;
  const bool is_store = has_entry(posix_file_system(), subject.file, kStoreEntry);
  const std::vector<Check> checks = is_store ? checks_of_a_store() : checks_of_a_strategy();
  check_names(checks, only);
  if (is_store && !is_url(subject.url)) {
    throw Error(SK_ERROR_CALL, "{} is a store; with --url, give a place where it may write",
                subject.file.string());
  }
  if (is_store) subject.url = Path(subject.url) / ("check-" + random_token(8));
  const char* obstacle = nullptr;
  for (const Check& check : checks) {
    const bool is_chosen = only.empty() || std::count(only.begin(), only.end(), check.name) > 0;
    if (!is_chosen && !check.is_needed_by_the_rest) continue;
    if (obstacle != nullptr) {
      report(check.name, {Outcome::kSkipped, fmt::format("not run, since '{}' failed", obstacle)});
      continue;
    }
    const auto [verdict, ending] =
        run_isolated([&] { return check.run(subject); }, subject.timeout_seconds);
    if (ending == Ending::kWrongCall) throw Error(SK_ERROR_CONFIG, "{}", verdict.detail);
    report(check.name, verdict);
    // The same hang would cost each later check its whole deadline.
    const bool stops = check.is_needed_by_the_rest || ending == Ending::kTimedOut;
    if (verdict.outcome == Outcome::kFailed && stops) obstacle = check.name;
  }
  if (is_store) run_isolated([&] { return clear_store(subject); }, subject.timeout_seconds);
}

}  // namespace shardkeep::conformance
