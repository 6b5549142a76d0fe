// `shardkeep status`.
#include <algorithm>

#include "cli/commands/commands.h"
#include "cli/terminal/output.h"
#include "cli/terminal/progress.h"
#include "protocol/heartbeat.h"
#include "protocol/message.h"

namespace shardkeep {

int show_status(const Invocation& invocation) {
  const Path directory = chosen_path(invocation);
  const std::optional<Claimant> job = metered_store().find_claimant(directory);
  if (!job || !job->status.is_object()) {
    throw Error(metered_files().status(directory) ? SK_ERROR_ABSENT : SK_ERROR_CALL,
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
  if (advances) {
    for (RankStatus& rank : status.ranks) rank.heartbeat.gate.reset();
  }
  const Diagnosis diagnosis = advances ? Diagnosis{{}, "it is advancing"} : diagnose(status);
  if (invocation.json) {
    Json report = {{"path", directory.string()}, {"alive", job->is_alive},
                   {"host", job->host},          {"process", job->process},
                   {"summary", diagnosis.text},  {"odd", diagnosis.odd}};
    to_json(report, status);
    for (Json& rank : report.at("ranks")) {
      rank.erase("busy");  // only the coordinator's concern
      rank.erase("gate");
    }
    Json& waits = report["waits"] = Json::array();
    for (const auto& [gate, waiting, missing] : find_gate_waits(status)) {
      waits.push_back({{"collective", gate.collective},
                       {"group", gate.group},
                       {"ranks", waiting},
                       {"missing", missing}});
    }
    print_json(report);
  } else {
    print_lines(fmt::format("the job of process {} on {}{}: {}\n{}", job->process, job->host,
                            advances || !is_current ? ""
                                                    : fmt::format(" has not advanced for {:.0f} s",
                                                                  status.still_seconds),
                            diagnosis.text, tabulate(status)));
  }
  return job->is_alive ? kExitGood : kExitBad;
}

}  // namespace shardkeep
