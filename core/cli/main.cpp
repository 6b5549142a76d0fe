// The `shardkeep` program, and its exit status.
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstring>

#include "cli/arguments.h"
#include "cli/commands/commands.h"
#include "cli/terminal/output.h"
#include "cli/terminal/progress.h"
#include "reading/held_files.h"

namespace shardkeep {
namespace {

int run(int argc, char** argv, Invocation& invocation) {
  // Python ignores it for the programs that it starts, and then `| head` would end in an error.
  std::signal(SIGPIPE, SIG_DFL);
  const auto command = parse_arguments(argc, argv, invocation);
  find_url_settings_by([&] {
    const Config config = read_config(invocation);
    return UrlSettings{config.plugin_dirs, config.timeout_seconds};
  });
  int status = kExitBad;
  // None prints or publishes anything before its last read.
  retry_if_taken_away([&] { status = command(invocation); });
  if (std::fflush(stdout) != 0) {
    throw Error(SK_ERROR_IO, "cannot write the report: {}. Check where the output goes",
                std::strerror(errno));
  }
  return status;
}

int report(const Error& error, bool json) {
  print_complaint(error.what());
  if (json && std::ferror(stdout) == 0) print_json({{"error", error.what()}});
  if (Progress::signal() != 0) {
    // A shell's loop stops only if its command died of the signal.
    std::fflush(stdout);
    std::raise(Progress::signal());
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
