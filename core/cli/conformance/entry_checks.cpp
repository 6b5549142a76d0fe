// Checks of what a plugin shows before it is given any tensor.
#include <dlfcn.h>

#include "cli/conformance/checks.h"
#include "cli/conformance/isolation.h"
#include "io/shared_library.h"

namespace shardkeep::conformance {

Verdict check_loading(const Candidate& candidate) {
  const LoadedPlugin& plugin = candidate.plugin;
  const sk_plugin& hooks = plugin.hooks;
  const bool has_all = hooks.begin_training && hooks.end_training && hooks.lay_out;
  const bool has_any = hooks.begin_training || hooks.end_training || hooks.lay_out ||
                       hooks.before_forward || hooks.after_forward || hooks.before_backward ||
                       hooks.after_backward || hooks.after_pass || hooks.before_step ||
                       hooks.after_step;
  if (has_any && !has_all) {
    fail_check("it has step hooks, but not all of begin_training, end_training and lay_out");
  }
  if (!has_all && plugin.distributed_types.empty()) {
    fail_check("it serves no distributed type and has no step hooks, so nothing would use it");
  }
  return {Outcome::kPassed,
          fmt::format("'{}', built for ABI {}.{}", plugin.name, SK_ABI_MAJOR, hooks.abi_minor)};
}

Verdict check_exports(const Candidate& candidate) {
  return check_exports_of(candidate.subject.file, kStrategyEntry, "shardkeep_add_strategy()");
}

Verdict check_exports_of(const Path& file, const char* entry, const char* builder) {
  Names others = exported_symbols(posix_file_system(), file);
  // One file may serve several majors.
  std::erase_if(others, [&](const auto& symbol) { return symbol.starts_with(entry); });
  if (!others.empty()) {
    fail_check("it also exports {}; build it with {}", list_names(others), builder);
  }
  // This program has core compiled in, so only the plugin can have brought the library.
  if (::dlopen("libshardkeep.so", RTLD_NOW | RTLD_NOLOAD) != nullptr) {
    fail_check("it links libshardkeep.so; a plugin reaches core through sk_host alone");
  }
  return {Outcome::kPassed, "its entry point alone"};
}

Verdict check_creation(const Candidate& candidate) {
  const std::vector<Option>& options = candidate.subject.options;
  if (candidate.plugin.hooks.create == nullptr && !options.empty()) {
    end_check({Outcome::kFailed,
               fmt::format("unknown option '{}'; the plugin takes none", options.front().key)},
              Ending::kWrongCall);
  }
  Tally tally;
  bool blames_options = true;
  for (const int ranks : candidate.subject.rank_counts) {
    const Activity activity(count_ranks(ranks));
    Strategies strategies;
    const Refusal refusal = candidate.create(ranks, strategies);
    blames_options = blames_options && refusal && refusal->code() == SK_ERROR_CONFIG;
    tally.add(refusal);
  }
  Verdict verdict = tally.verdict();
  if (!blames_options) return verdict;
  verdict.detail += ". Give the plugin options that it takes with --config";
  end_check(verdict, Ending::kWrongCall);
}

Verdict check_options(const Candidate& candidate) {
  if (candidate.plugin.hooks.create == nullptr) return {Outcome::kPassed, "it takes none"};
  const Option unknown{
      .key = "no_such_option", .type = SK_OPTION_INTEGER, .text = "1", .integer = 1};
  std::vector<Option> options = candidate.subject.options;
  options.push_back(unknown);
  for (const int ranks : candidate.subject.rank_counts) {
    const Activity activity(count_ranks(ranks));
    Strategies strategies;
    if (candidate.create(ranks, strategies)) continue;
    const Refusal refusal = refusal_of_all(
        ranks, [&](int rank) { const Strategy strategy(candidate.plugin, options, rank, ranks); });
    if (!refusal) fail_check("it accepts the unknown option '{}'", unknown.key);
    if (std::string_view(refusal->what()).find(unknown.key) == std::string_view::npos) {
      fail_check("its refusal of the option '{}' does not name it: {}", unknown.key,
                 refusal->what());
    }
  }
  return {Outcome::kPassed, "an unknown one is refused by name"};
}

}  // namespace shardkeep::conformance
