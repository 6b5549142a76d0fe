// `shardkeep ls`.
#include <algorithm>

#include "cli/commands/commands.h"
#include "cli/terminal/output.h"
#include "cli/terminal/progress.h"
#include "store/catalog.h"

namespace shardkeep {
namespace {

// The rest are known by the heads of their manifests.
constexpr std::size_t kCheckedWhole = 32;

constexpr std::size_t kColumns = 100;
constexpr std::size_t kNameColumns = 24;  // a longer one gets a line of its own
constexpr std::size_t kStrategyColumns = 16;

void check_newest(Catalog& catalog, std::vector<Listing>& listings) {
  for (Listing& listing : std::span(listings).first(std::min(kCheckedWhole, listings.size()))) {
    if (listing.problem) continue;
    const std::optional<Listing> now =
        catalog.look_at(listing.path, {.checks_whole_manifests = true});
    if (now) listing = *now;
  }
}

// Words, in lines of at most `width` where they allow it.
Names wrap(const std::string& text, std::size_t width) {
  Names lines;
  for (const std::string& word : split_at(text, ' ')) {
    if (!lines.empty() && lines.back().size() + 1 + word.size() <= width) {
      lines.back() += ' ' + word;
    } else {
      lines.push_back(word);
    }
  }
  return lines;
}

// As many as fit, losses first.
std::string abridge(const Metrics& metrics, std::size_t width) {
  Names all;
  for (const auto& metric : metrics) all.push_back(show_metrics({metric}));
  std::stable_partition(all.begin(), all.end(),
                        [](const auto& one) { return one.find("loss") != one.npos; });
  for (std::size_t count = std::min(all.size(), width); count > 0; --count) {
    std::string text = list_names(all, count);
    if (text.size() <= width) return text;
  }
  return all.empty() ? "" : fmt::format("({})", all.size());
}

std::vector<Names> make_table(const std::vector<Listing>& listings) {
  std::vector<Names> rows{{"NAME", "STEP", "RANKS", "STRATEGY", "SIZE", "SAVED (UTC)", "METRICS"}};
  std::vector<std::pair<std::size_t, const Metrics*>> with_metrics;  // by row
  for (const Listing& listing : listings) {
    std::string name = listing.path.filename();
    if (name.size() > kNameColumns) rows.push_back({std::exchange(name, "")});
    if (listing.problem) {
      std::string problem = listing.problem->what();
      const std::string folder = listing.path.string() + '/';
      if (const auto at = problem.find(folder); at != problem.npos)
        problem.erase(at, folder.size());
      for (std::string& line : wrap(problem, kColumns - kNameColumns - 2)) {
        rows.push_back({std::exchange(name, ""), std::move(line)});
      }
      continue;
    }
    std::string strategies = list_names(listing.strategies);
    if (strategies.size() > kStrategyColumns) {
      strategies = fmt::format("{:.{}}...", strategies, kStrategyColumns - 3);
    }
    std::string minute = listing.created.substr(0, std::size("YYYY-MM-DD HH:MM") - 1);
    std::ranges::replace(minute, 'T', ' ');
    if (!listing.metrics.empty()) with_metrics.emplace_back(rows.size(), &listing.metrics);
    rows.push_back({name, std::to_string(listing.step), std::to_string(listing.ranks), strategies,
                    show_bytes(listing.bytes), minute, ""});
  }
  const std::size_t taken = std::min(format_table(rows).find("METRICS"), kColumns);
  for (const auto& [row, metrics] : with_metrics) {
    rows[row].back() = abridge(*metrics, kColumns - taken);
  }
  if (with_metrics.empty()) rows.front().back().clear();
  return rows;
}

Json make_report(const std::vector<Listing>& listings) {
  Json report = Json::array();
  for (const Listing& listing : listings) {
    const std::string name = listing.path.filename();
    Json& entry = report.emplace_back(Json{{"name", name}, {"path", listing.path.string()}});
    if (listing.problem) {
      entry["problem"] = listing.problem->what();
      continue;
    }
    entry.update({{"step", listing.step},
                  {"sequence", listing.sequence},
                  {"ranks", listing.ranks},
                  {"strategies", listing.strategies},
                  {"bytes", listing.bytes},
                  {"created", listing.created},
                  {"metrics", listing.metrics}});
  }
  return report;
}

}  // namespace

int list_checkpoints(const Invocation& invocation) {
  const Path path = chosen_path(invocation);
  Catalog catalog(metered_files());
  const std::optional<FileStatus> status = metered_files().status(path);
  const std::optional<Listing> itself = catalog.look_at(path);
  if (!itself && (!status || !status->is_directory)) {
    throw Error(SK_ERROR_CALL, "{} {}", path.string(),
                status ? "is not a directory" : "does not exist");
  }
  std::vector<Listing> listings = itself ? std::vector{*itself} : catalog.list(path);
  check_newest(catalog, listings);
  std::reverse(listings.begin(), listings.end());

  if (invocation.json) {
    print_json({{"checkpoints", make_report(listings)}});
  } else if (listings.empty()) {
    print_line("no checkpoints in {}", path.string());
  } else {
    print_table(make_table(listings));
  }
  const auto has_problem = [](const Listing& one) { return one.problem.has_value(); };
  return std::ranges::any_of(listings, has_problem) ? kExitBad : kExitGood;
}

}  // namespace shardkeep
