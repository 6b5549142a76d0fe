// The `shardkeep` program: its arguments and exit status.
#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>

#include "base/error.h"
#include "base/json.h"
#include "cli/commands.h"

namespace shardkeep {
namespace {

// Each is a thread.
constexpr int kMostRanksChecked = 64;

int run(int argc, char** argv, Invocation& invocation) {
  CLI::App app("Looks at Shardkeep's checkpoints and plugins.", "shardkeep");
  app.footer(
      "Exit status: 0 if all is good, 1 for a bad checkpoint or plugin, 2 for a wrong call.");
  app.set_version_flag("--version", SHARDKEEP_VERSION);
  app.require_subcommand(0, 1);

  CLI::App* plugins = app.add_subcommand("plugins", "List the strategy plugins that are found");
  CLI::App* check = app.add_subcommand("check-plugin", "Test a strategy plugin for conformance");
  CLI::App* ls = app.add_subcommand("ls", "List a run's checkpoints, oldest first");
  CLI::App* verify = app.add_subcommand("verify", "Check every byte of a checkpoint");
  for (CLI::App* command : {ls, verify}) {
    command->add_option("path", invocation.path,
                        "A checkpoint, or a run's directory (default: checkpoint.dir)");
  }
  CLI::App* status = app.add_subcommand("status", "Show what each rank of a live job is doing");
  status->add_option("path", invocation.path, "A run's directory (default: checkpoint.dir)");
  verify->add_flag("--all", invocation.all, "In a run's directory, check all and not the newest");
  for (CLI::App* command : {plugins, ls, verify, status}) {
    command->add_option("--config", invocation.config,
                        "The TOML file (default: $SHARDKEEP_CONFIG, else ./shardkeep.toml)");
  }
  check->add_option("file", invocation.path, "The plugin's .so file")->required();
  check->add_option("--config", invocation.config, "A TOML file with its [strategy.options]");
  check->add_option("--ranks", invocation.rank_counts, "The numbers of ranks to try")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->check(CLI::Range(1, kMostRanksChecked))
      ->capture_default_str();
  check->add_option("--only", invocation.only, "The checks to run (default: all)")
      ->delimiter(',')
      ->allow_extra_args(false);
  check->add_option("--timeout", invocation.timeout_seconds, "Seconds that each check may take")
      ->check(CLI::Range(0.001, 86400.0))
      ->capture_default_str();
  for (CLI::App* command : {plugins, check, ls, verify, status}) {
    command->add_flag("--json", invocation.json, "Print the report as JSON");
  }

  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? kExitGood : kExitWrongCall;
  }
  if (*plugins) return list_plugins(invocation);
  if (*check) return check_plugin(invocation);
  if (*ls) return list_checkpoints(invocation);
  if (*verify) return verify_checkpoints(invocation);
  if (*status) return show_status(invocation);
  fmt::print(stderr, "{}", app.help());
  return kExitWrongCall;
}

int report(const Error& error, bool json) {
  fmt::print(stderr, "shardkeep: {}\n", error.what());
  if (json) {
    const Json failure = {{"error", error.what()}};
    fmt::print("{}\n", failure.dump(2, ' ', false, Json::error_handler_t::replace));
  }
  const bool wrong_call = error.code() == SK_ERROR_CALL || error.code() == SK_ERROR_CONFIG;
  return wrong_call ? kExitWrongCall : kExitBad;
}

}  // namespace
}  // namespace shardkeep

// NOLINTNEXTLINE(bugprone-exception-escape): only printing the error can throw
int main(int argc, char** argv) {
  shardkeep::Invocation invocation;
  try {
    return shardkeep::run(argc, argv, invocation);
  } catch (...) {
    return shardkeep::report(shardkeep::current_error(), invocation.json);
  }
}
