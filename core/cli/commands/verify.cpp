// `shardkeep verify`.
#include <algorithm>

#include "cli/commands/commands.h"
#include "cli/sources/source.h"
#include "cli/sources/ungathered.h"
#include "cli/terminal/output.h"
#include "cli/terminal/progress.h"
#include "store/catalog.h"

namespace shardkeep {
namespace {

struct Finding {
  Path path;
  std::string summary;  // if it is whole
  Names problems;
  Names warnings;
};

Finding verify_checkpoint(const Path& path) {
  Finding finding{path};
  try {
    const std::unique_ptr<Checkpoint> checkpoint = Checkpoint::hold(metered_store(), path);
    const Manifest& manifest = checkpoint->manifest();
    finding.summary = fmt::format("step {}, {}", manifest.step, show_bytes(manifest.bytes()));
    const Progress progress("verifying", manifest.all_bytes());
    finding.problems = checkpoint->verify();
  } catch (const Error& error) {
    if (error.code() == SK_ERROR_INTERRUPTED || error.code() == kTakenAway) throw;
    finding.problems = {error.what()};
  }
  return finding;
}

// Nothing is found of one that a live job has pruned since it was listed.
Finding verify_unless_pruned(const Path& path) {
  Finding finding;
  retry_if_taken_away([&] {
    if (Catalog(metered_files()).look_at(path)) finding = verify_checkpoint(path);
  });
  return finding;
}

using Check = std::function<Finding()>;

// Those whose manifests cannot be read come first, since each may be the newest.
std::vector<Check> check_checkpoints(const Path& path, bool all) {
  std::vector<Check> checks;
  bool has_newest = false;
  for (const Listing& listing : Catalog(metered_files()).resolve(path)) {
    if (has_newest) {
      checks.emplace_back([older = listing.path] { return verify_unless_pruned(older); });
      continue;
    }
    // At once, so that nothing is printed before a retry.
    checks.emplace_back([finding = verify_checkpoint(listing.path)] { return finding; });
    has_newest = !listing.problem;
    if (has_newest && !all) break;
  }
  return checks;
}

Finding verify_weight_set(const Path& path) {
  const WeightSet set(metered_files(), path);
  Finding finding{path,
                  fmt::format("{} in {}, {}", show_count(set.tensors.size(), "tensor"),
                              show_count(set.files.size(), "file"), show_bytes(set.tensor_bytes())),
                  set.problems, set.warnings};
  for (std::string& found : find_ungathered(set)) finding.problems.push_back(std::move(found));
  return finding;
}

// What is wrong with the folder itself, beside its sets.
Finding verify_neighbours(const Path& path, const WeightFolder& folder) {
  Finding finding{path};
  for (const std::string& name : folder.doubled) {
    finding.problems.push_back(fmt::format(
        "it has both {0} and {0}.index.json; transformers loads the first and diffusers the second",
        name));
  }
  if (!folder.strays.empty()) {
    (folder.has_index ? finding.warnings : finding.problems)
        .push_back(
            fmt::format("no index in {} lists {}", path.string(), list_names(folder.strays)));
  }
  return finding;
}

int report_findings(const Invocation& invocation, const std::vector<Check>& checks) {
  bool good = true;
  Json entries = Json::array();
  Names warnings;
  for (const auto& check : checks) {
    const Finding finding = check();
    warnings.insert(warnings.end(), finding.warnings.begin(), finding.warnings.end());
    const bool is_whole = finding.problems.empty();
    if (is_whole && finding.summary.empty()) continue;
    good = good && is_whole;
    entries.push_back(
        {{"path", finding.path.string()}, {"whole", is_whole}, {"problems", finding.problems}});
    if (invocation.json) continue;
    is_whole ? print_line("{} is whole: {}", finding.path.string(), finding.summary)
             : print_line("{} cannot be loaded:", finding.path.string());
    for (const std::string& problem : finding.problems) print_line("  {}", problem);
  }
  invocation.json ? print_json({{"checkpoints", entries}, {"warnings", warnings}})
                  : print_warnings(warnings);
  return good ? kExitGood : kExitBad;
}

}  // namespace

int verify_checkpoints(const Invocation& invocation) {
  const Path path = chosen_path(invocation);
  std::vector<Check> checks;
  if (!is_safetensors_path(path)) {
    checks = check_checkpoints(path, invocation.all);
  } else if (!is_folder(path)) {
    checks.emplace_back([path] { return verify_weight_set(path); });
  }
  if (is_folder(path)) {
    for (const Path& directory : find_weight_folders(path)) {
      const WeightFolder folder(metered_files(), directory);
      checks.emplace_back([directory, folder] { return verify_neighbours(directory, folder); });
      for (const Path& set : folder.sets)
        checks.emplace_back([set] { return verify_weight_set(set); });
    }
  }
  return report_findings(invocation, checks);
}

}  // namespace shardkeep
