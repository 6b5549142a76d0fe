#include "cli/commands.h"

#include <algorithm>
#include <array>

#include "base/json.h"
#include "config/config.h"
#include "conformance/conformance.h"
#include "control/message.h"
#include "control/pulse.h"
#include "store/catalog.h"
#include "store/checkpoint.h"
#include "store/claim.h"
#include "strategy/registry.h"

namespace shardkeep {
namespace {

Config read_config(const Invocation& invocation) {
  return invocation.config ? read_config_file(posix_file_system(), *invocation.config)
                           : read_default_config(posix_file_system());
}

Path chosen_path(const Invocation& invocation) {
  return invocation.path ? absolute_path(*invocation.path) : read_config(invocation).checkpoint_dir;
}

void print_json(const Json& report) {
  fmt::print("{}\n", report.dump(2, ' ', false, Json::error_handler_t::replace));
}

Names find_problems(const Listing& listing) {
  try {
    return Checkpoint(posix_file_system(), listing.path).verify();
  } catch (const Error& error) {
    return {error.what()};
  }
}

}  // namespace

int list_plugins(const Invocation& invocation) {
  const Registry registry =
      Registry::scan(posix_file_system(), read_config(invocation).plugin_dirs);
  Json report = {
      {"plugins", Json::array()}, {"problems", registry.problems}, {"searched", Names()}};
  for (const Path& directory : registry.searched) report["searched"].push_back(directory.string());
  for (const LoadedPlugin& plugin : registry.plugins) {
    report["plugins"].push_back(
        {{"name", plugin.name},
         {"summary", plugin.summary},
         {"distributed_types", plugin.distributed_types},
         {"abi", fmt::format("{}.{}", SK_ABI_MAJOR, plugin.hooks.abi_minor)},
         {"file", plugin.file.string()}});
    if (invocation.json) continue;
    fmt::print("{}: {}\n  serves {}\n  {}\n", plugin.name, plugin.summary,
               fmt::join(plugin.distributed_types, ", "), plugin.file.string());
  }
  if (invocation.json) {
    print_json(report);
  } else {
    for (const std::string& problem : registry.problems) fmt::print(stderr, "{}\n", problem);
  }
  return registry.problems.empty() ? kExitGood : kExitBad;
}

int check_plugin(const Invocation& invocation) {
  conformance::Subject subject{.file = absolute_path(invocation.path.value()),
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
    if (!invocation.json) fmt::print("{:7}  {:14}  {}\n", outcome, check, verdict.detail);
  });
  if (invocation.json) {
    print_json({{"file", subject.file.string()}, {"passes", failed.empty()}, {"checks", checks}});
  } else if (failed.empty()) {
    fmt::print("{} passes {}\n", subject.file.string(),
               subject.only.empty() ? "all checks that apply" : "the chosen checks");
  } else {
    fmt::print("{} fails {}\n", subject.file.string(), list_names(failed, failed.size()));
  }
  return failed.empty() ? kExitGood : kExitBad;
}

int list_checkpoints(const Invocation& invocation) {
  const Path path = chosen_path(invocation);
  Catalog catalog(posix_file_system());
  const std::optional<FileStatus> status = posix_file_system().status(path);
  if (!status || !status->is_directory) {
    throw Error(SK_ERROR_CALL, "{} {}", path.string(),
                status ? "is no directory" : "does not exist");
  }
  const std::optional<Listing> itself = catalog.look_at(path);
  std::vector<Listing> listings = itself ? std::vector{*itself} : catalog.list(path);
  std::reverse(listings.begin(), listings.end());

  bool good = true;
  Json report = Json::array();
  std::vector<Names> rows{{"NAME", "STEP", "RANKS", "STRATEGY", "SIZE", "SAVED"}};
  for (const Listing& listing : listings) {
    const std::string name = listing.path.filename();
    Json& entry = report.emplace_back(Json{{"name", name}, {"path", listing.path.string()}});
    if (listing.problem) {
      good = false;
      entry["problem"] = listing.problem->what();
      rows.push_back({name, listing.problem->what()});
      continue;
    }
    entry.update({{"step", listing.step},
                  {"sequence", listing.sequence},
                  {"ranks", listing.ranks},
                  {"strategies", listing.strategies},
                  {"bytes", listing.bytes},
                  {"created", listing.created}});
    rows.push_back({name, std::to_string(listing.step), std::to_string(listing.ranks),
                    list_names(listing.strategies), show_bytes(listing.bytes), listing.created});
  }
  if (invocation.json) {
    print_json({{"checkpoints", report}});
  } else if (listings.empty()) {
    fmt::print("no checkpoints in {}\n", path.string());
  } else {
    fmt::print("{}\n", format_table(rows));
  }
  return good ? kExitGood : kExitBad;
}

int verify_checkpoints(const Invocation& invocation) {
  std::vector<Listing> listings = Catalog(posix_file_system()).resolve(chosen_path(invocation));
  if (!invocation.all) {
    // One whose manifest cannot be read comes first, since it may be the newest.
    const auto newest = std::find_if(listings.begin(), listings.end(),
                                     [](const Listing& listing) { return !listing.problem; });
    if (newest != listings.end()) listings.erase(newest + 1, listings.end());
  }
  bool good = true;
  Json report = Json::array();
  for (const Listing& listing : listings) {
    const Names problems = find_problems(listing);
    good = good && problems.empty();
    report.push_back(
        {{"path", listing.path.string()}, {"whole", problems.empty()}, {"problems", problems}});
    if (invocation.json) continue;
    if (problems.empty()) {
      fmt::print("{} is whole: step {}, {}\n", listing.path.string(), listing.step,
                 show_bytes(listing.bytes));
    } else {
      fmt::print("{} cannot be loaded:\n  {}\n", listing.path.string(),
                 fmt::join(problems, "\n  "));
    }
  }
  if (invocation.json) print_json({{"checkpoints", report}});
  return good ? kExitGood : kExitBad;
}

int show_status(const Invocation& invocation) {
  const Path directory = chosen_path(invocation);
  const std::optional<Claimant> job = find_claimant(directory);
  if (!job || !job->status.is_object()) {
    throw Error(posix_file_system().status(directory) ? SK_ERROR_ABSENT : SK_ERROR_CALL,
                "no job is using {}. A job shows there once it has named it in its configuration, "
                "resumed from it or saved in it",
                directory.string());
  }
  JobStatus status = job->status;
  const bool is_current = job->is_alive && job->silent_seconds < kSilenceSeconds;
  if (!is_current && !status.ranks.empty()) {
    status.ranks[0].lost =
        fmt::format("rank 0 {} {:.0f} s ago", job->is_alive ? "stopped answering" : "died",
                    job->silent_seconds);
  }
  const auto is_lost = [](const RankStatus& rank) { return rank.lost.has_value(); };
  const bool is_whole = std::none_of(status.ranks.begin(), status.ranks.end(), is_lost);
  // Ranks that advance are never looked at in the same instant, so they would seem to differ.
  const bool advances = is_whole && status.still_seconds < 4 * kLookSeconds;
  const Diagnosis diagnosis = advances ? Diagnosis{{}, "it is advancing"} : diagnose(status);
  if (invocation.json) {
    Json report = {{"path", directory.string()}, {"alive", job->is_alive},
                   {"host", job->host},          {"process", job->process},
                   {"summary", diagnosis.text},  {"odd", diagnosis.odd}};
    to_json(report, status);
    print_json(report);
  } else {
    fmt::print("the job of process {} on {}{}: {}\n{}\n", job->process, job->host,
               advances || !is_current
                   ? ""
                   : fmt::format(" has not advanced for {:.0f} s", status.still_seconds),
               diagnosis.text, tabulate(status));
  }
  return job->is_alive ? kExitGood : kExitBad;
}

}  // namespace shardkeep
