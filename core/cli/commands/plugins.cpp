// `shardkeep plugins` and `shardkeep check-plugin`.
#include <array>

#include "bucket/store_plugin.h"
#include "cli/commands/commands.h"
#include "cli/conformance/conformance.h"
#include "cli/terminal/output.h"
#include "strategy/registry.h"

namespace shardkeep {

int list_plugins(const Invocation& invocation) {
  const std::vector<Path> directories = read_config(invocation).plugin_dirs;
  Registry registry = Registry::scan(posix_file_system(), directories);
  const StoreRegistry stores(posix_file_system(), directories);
  std::ranges::copy(stores.problems, std::back_inserter(registry.problems));
  Json report = {{"plugins", Json::array()},
                 {"stores", Json::array()},
                 {"problems", registry.problems},
                 {"searched", Names()}};
  for (const Path& directory : registry.searched) report["searched"].push_back(directory.string());
  for (const LoadedPlugin& plugin : registry.plugins) {
    report["plugins"].push_back(
        {{"name", plugin.name},
         {"summary", plugin.summary},
         {"distributed_types", plugin.distributed_types},
         {"abi", fmt::format("{}.{}", SK_ABI_MAJOR, plugin.hooks.abi_minor)},
         {"file", plugin.file.string()}});
    if (invocation.json) continue;
    print_line("{}: {}", plugin.name, plugin.summary);
    print_line("  serves {}", fmt::join(plugin.distributed_types, ", "));
    print_line("  {}", plugin.file.string());
  }
  for (const auto& [file, hooks] : stores.plugins) {
    report["stores"].push_back({{"scheme", hooks.scheme},
                                {"summary", hooks.summary},
                                {"abi", fmt::format("{}.{}", SK_ABI_MAJOR, hooks.abi_minor)},
                                {"file", file.string()}});
    if (invocation.json) continue;
    print_line("{}://: {}", hooks.scheme, hooks.summary);
    print_line("  {}", file.string());
  }
  if (invocation.json) {
    print_json(report);
  } else {
    for (const std::string& problem : registry.problems) print_complaint(problem);
  }
  return registry.problems.empty() ? kExitGood : kExitBad;
}

int check_plugin(const Invocation& invocation) {
  check_local_path(invocation.path.value());
  conformance::PluginUnderTest subject{.file = absolute_path(invocation.path.value()),
                                       .url = invocation.second_path,
                                       .rank_counts = invocation.rank_counts,
                                       .timeout_seconds = invocation.timeout_seconds,
                                       .only = invocation.only};
  const std::optional<FileStatus> status = posix_file_system().status(subject.file);
  if (!status || status->is_directory) {
    throw Error(SK_ERROR_CALL, "{} {}", subject.file.string(),
                status ? "is a directory" : "does not exist");
  }
  // The default file's options may be meant for another strategy.
  if (invocation.config) subject.options = read_config(invocation).options;

  Names failed;
  Json checks = Json::array();
  conformance::check_plugin(subject, [&](const char* check, const conformance::Verdict& verdict) {
    constexpr std::array kOutcomes{"passed", "skipped", "failed"};
    const char* outcome = kOutcomes.at(static_cast<std::size_t>(verdict.outcome));
    if (verdict.outcome == conformance::Outcome::kFailed) failed.emplace_back(check);
    checks.push_back({{"name", check}, {"outcome", outcome}, {"detail", verdict.detail}});
    if (!invocation.json)
      print_lines(fmt::format("{:7}  {:14}  {}", outcome, check, verdict.detail));
  });
  if (invocation.json) {
    print_json({{"file", subject.file.string()}, {"passes", failed.empty()}, {"checks", checks}});
  } else if (failed.empty()) {
    print_line("{} passes {}", subject.file.string(),
               subject.only.empty() ? "all checks that apply" : "the chosen checks");
  } else {
    print_line("{} fails {}", subject.file.string(), list_names(failed, failed.size()));
  }
  return failed.empty() ? kExitGood : kExitBad;
}

}  // namespace shardkeep
