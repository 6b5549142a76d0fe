// `shardkeep doctor`.
#include <unistd.h>

#include "base/temporary_names.h"
#include "bucket/store_plugin.h"
#include "cli/commands/commands.h"
#include "cli/terminal/output.h"
#include "cli/terminal/progress.h"
#include "device/device.h"
#include "format/bundle.h"
#include "io/mounts.h"
#include "io/url.h"
#include "strategy/dispatcher.h"
#include "strategy/registry.h"

namespace shardkeep {
namespace {

// What has been found, by section and by subject, in the order of the report.
class Findings {
 public:
  void note(const std::string& section, const std::string& subject, const std::string& text) {
    rows_.push_back({section, subject, text});
  }

  // What it throws would stop a job too.
  void attempt(const std::function<void()>& check) {
    try {
      check();
    } catch (const Error& error) {
      problems.emplace_back(error.what());
    }
  }

  void print(bool json) const {
    Json report = {{"problems", problems}, {"warnings", warnings}};
    std::vector<Names> table;
    for (std::size_t i = 0; i < rows_.size(); ++i) {
      const auto& [section, subject, text] = rows_[i];
      report[section][subject] = text;
      table.push_back({i > 0 && rows_[i - 1][0] == section ? "" : section, subject, text});
    }
    if (json) return print_json(report);
    print_table(table);
    print_line("");
    for (const std::string& warning : warnings) print_line("warning: {}", warning);
    for (const std::string& problem : problems) print_line("problem: {}", problem);
    if (problems.empty()) print_line("nothing was found that would stop a job");
  }

  Names problems;
  Names warnings;

 private:
  std::vector<std::array<std::string, 3>> rows_;
};

void examine_versions(const Json& packages, Findings& findings) {
  findings.note("versions", "shardkeep",
                fmt::format("{}, ABI {}.{}", SHARDKEEP_VERSION, SK_ABI_MAJOR, SK_ABI_MINOR));
  for (const Json& package : packages.value("versions", Json::array())) {
    findings.note("versions", package.at(0), package.at(1));
  }
  findings.problems = packages.value("problems", Names());
  findings.warnings = packages.value("warnings", Names());
}

// A machine without a GPU has no use for the module.
void examine_gpu(const Json& packages, Findings& findings) {
  std::optional<std::string> fault;
  try {
    if (load_cuda_module() == nullptr) {
      fault = "the CUDA module was not built; for a GPU, build Shardkeep again with nvcc in PATH";
    }
  } catch (const Error& error) {
    fault = error.what();
  }
  const Names devices = packages.value("gpus", Names());
  if (packages.contains("gpus")) {
    findings.note("gpu", "devices", devices.empty() ? "torch sees none" : list_names(devices));
  }
  findings.note("gpu", "module", fault.value_or("it loads"));
  if (fault && !devices.empty()) findings.problems.push_back(*fault);
}

void examine_plugins(const Config& config, Findings& findings) {
  const Registry registry = Registry::scan(posix_file_system(), config.plugin_dirs);
  const StoreRegistry stores(posix_file_system(), config.plugin_dirs);
  Names strategies;
  Names schemes;
  for (const LoadedPlugin& plugin : registry.plugins) strategies.push_back(plugin.name);
  for (const StorePlugin& store : stores.plugins) schemes.emplace_back(store.hooks.scheme);
  findings.note("plugins", "strategies", list_names(strategies, strategies.size()));
  findings.note("plugins", "stores", schemes.empty() ? "none" : list_names(schemes));
  std::ranges::copy(registry.problems, std::back_inserter(findings.warnings));
  std::ranges::copy(stores.problems, std::back_inserter(findings.warnings));
  // As in a job, it finds the strategy and hands that its options.
  const Dispatcher dispatcher(posix_file_system(), config, 0, 1);
}

// A job makes the rest of the path.
Path nearest_folder(Path path) {
  for (; !posix_file_system().status(path); path = path.parent_path()) {
    if (!std::filesystem::is_symlink(path)) continue;
    throw Error(SK_ERROR_IO, "{} is a link that leads nowhere; make its target", path.string());
  }
  return path;
}

// Returns whether a file there can have a second name.
bool try_writing(const Path& folder) {
  FileSystem& files = posix_file_system();
  const Path trial =
      folder / fmt::format("{}{}{}", kScratchPrefix, random_token(kIdDigits), kDoomedSuffix);
  bool links = false;
  FirstFailure failure;
  failure.attempt([&] {
    files.create_directory(trial);
    write_whole_file(files, trial / "first", "trial");
    links = files.open(trial / "first")->link(trial / "second");
  });
  failure.attempt([&] { files.remove(trial); });
  failure.raise();
  return links;
}

// Returns the bytes that are free.
std::uint64_t examine_folder(const char* section, const Path& path, Findings& findings) {
  const Path folder = nearest_folder(path);
  if (!posix_file_system().status(folder)->is_directory || ::access(folder.c_str(), W_OK) != 0) {
    throw Error(SK_ERROR_IO, "{} is no folder that a job may write in; name another",
                folder.string());
  }
  const bool links = try_writing(folder);
  const std::uint64_t free = std::filesystem::space(folder).available;
  findings.note(section, "free", show_bytes(free));
  findings.note(section, "commit",
                find_bucket_mount(folder) ? "as in a bucket, with no rename" : "by a rename");
  findings.note(section, "frozen weights",
                links ? "shared between checkpoints" : "written again, for lack of hard links");
  return free;
}

void examine_run(const Path& run, const Config& config, Findings& findings) {
  Store& store = metered_store();
  findings.note("run", "path", run.string());
  store.check_path(run);
  std::optional<std::uint64_t> free;
  if (is_url(run)) {
    const std::optional<std::string> warning = store.check_access(run, true);
    findings.note("run", "commit", warning ? "by a plain write" : "by a conditional write");
    if (warning) findings.warnings.push_back(*warning);
  } else {
    const std::optional<FileStatus> status = store.files().status(run);
    const bool is_one_file = status && is_bundle(store.files(), run, *status);
    free = examine_folder("run", is_one_file ? run.parent_path() : run, findings);
    const std::optional<std::string> mount = store.find_write_back(nearest_folder(run));
    if (mount && !config.trusts_fsync.value_or(false)) {
      findings.warnings.push_back(fmt::format(
          "on the mount {}, fsync may return before the data has left this host, so the newest "
          "checkpoint can be lost with the host",
          *mount));
    }
  }

  const std::optional<Listing> itself = Catalog(store.files()).look_at(run);
  std::vector<Listing> listings = itself ? std::vector{*itself} : Catalog(store.files()).list(run);
  std::erase_if(listings, [&](const Listing& one) {
    if (one.problem) findings.warnings.emplace_back(one.problem->within(one.path.string()).what());
    return one.problem.has_value();
  });
  findings.note("run", "checkpoints",
                listings.empty() ? "none"
                                 : fmt::format("{}, of which {} is the newest", listings.size(),
                                               listings[0].path.filename().string()));
  if (free && !listings.empty() && *free < listings[0].bytes) {
    findings.problems.push_back(fmt::format(
        "{} has no room for another checkpoint of {}; the old ones go only after a save",
        run.string(), show_bytes(listings[0].bytes)));
  }
  if (const Claimant job = store.find_claimant(run).value_or(Claimant()); job.is_alive) {
    findings.problems.push_back(
        fmt::format("the job of process {} on {} is using {}, so another may only read there",
                    job.process, job.host, run.string()));
  }
}

}  // namespace

int examine_setup(const Invocation& invocation) {
  Findings findings;
  const Json packages = parse_json(invocation.packages, SK_ERROR_CALL);
  examine_versions(packages, findings);
  examine_gpu(packages, findings);
  findings.attempt([&] {
    const Config config = read_config(invocation);
    findings.attempt([&] { examine_plugins(config, findings); });
    findings.attempt([&] { examine_run(chosen_path(invocation), config, findings); });
    if (config.local_dir.empty()) return;
    findings.note("local_dir", "path", config.local_dir.string());
    examine_folder("local_dir", config.local_dir, findings);
  });
  findings.print(invocation.json);
  return findings.problems.empty() ? kExitGood : kExitBad;
}

}  // namespace shardkeep
