// `shardkeep ls`.
#include <algorithm>

#include "cli/commands/commands.h"
#include "cli/terminal/output.h"
#include "store/catalog.h"

namespace shardkeep {
namespace {

// The rest are known by the heads of their manifests.
constexpr std::size_t kCheckedWhole = 32;

void check_newest(Catalog& catalog, std::vector<Listing>& listings) {
  for (Listing& listing : std::span(listings).first(std::min(kCheckedWhole, listings.size()))) {
    if (listing.problem) continue;
    const std::optional<Listing> now =
        catalog.look_at(listing.path, {.checks_whole_manifests = true});
    if (now) listing = *now;
  }
}

}  // namespace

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
  check_newest(catalog, listings);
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
                  {"created", listing.created},
                  {"metrics", listing.metrics}});
    rows.push_back({name, std::to_string(listing.step), std::to_string(listing.ranks),
                    list_names(listing.strategies), show_bytes(listing.bytes), listing.created});
    if (!listing.metrics.empty()) rows.back().push_back(show_metrics(listing.metrics));
    if (rows.back().size() > rows.front().size()) rows.front().emplace_back("METRICS");
  }
  if (invocation.json) {
    print_json({{"checkpoints", report}});
  } else if (listings.empty()) {
    print_line("no checkpoints in {}", path.string());
  } else {
    print_table(rows);
  }
  return good ? kExitGood : kExitBad;
}

}  // namespace shardkeep
