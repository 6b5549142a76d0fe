// `shardkeep config`.
#include "cli/commands/commands.h"
#include "cli/engine_config/translation.h"
#include "cli/terminal/output.h"
#include "strategy/dispatcher.h"

namespace shardkeep {
namespace {

void check_toml(const Path& file, bool json) {
  FileSystem& files = posix_file_system();
  const Config config = read_config_file(files, file);
  // As in a job, it finds the strategy and hands that its options.
  const Dispatcher dispatcher(files, config, 0, 1);
  Names warnings;
  for (const Path& directory : config.plugin_dirs) {
    if (files.status(directory)) continue;
    warnings.push_back(
        fmt::format("{}, in strategy.plugin_dirs, does not exist; correct the path, or remove it",
                    directory.string()));
  }
  if (json) {
    return print_json({{"format", "shardkeep"},
                       {"strategy", config.strategy},
                       {"checkpoint_dir", config.checkpoint_dir.string()},
                       {"warnings", warnings}});
  }
  print_warnings(warnings);
  print_line("{} is valid: strategy {}, checkpoints in {}", file.string(), config.strategy,
             config.checkpoint_dir.string());
}

void print_translation(const Path& file, bool is_yaml, bool json) {
  Names warnings;
  const Translation translation = translate_config(posix_file_system(), file, is_yaml, warnings);
  const std::string toml = translation.to_toml();
  if (json) {
    return print_json({{"format", translation.format},
                       {"strategy", translation.strategy},
                       {"toml", toml},
                       {"warnings", warnings}});
  }
  print_warnings(warnings);
  print_lines(std::string_view(toml).substr(0, toml.size() - 1));
}

}  // namespace

int show_config(const Invocation& invocation) {
  const Path file = chosen_path(invocation);
  const std::optional<FileStatus> status = posix_file_system().status(file);
  if (!status || status->is_directory) {
    throw Error(SK_ERROR_CALL, "{} {}", file.string(),
                status ? "is a directory" : "does not exist");
  }
  const std::string suffix = fold_name(file.extension().string());
  const bool is_yaml = suffix == ".yaml" || suffix == ".yml";
  if (!is_yaml && suffix != ".toml" && suffix != ".json" && suffix != ".hjson") {
    throw Error(SK_ERROR_CALL, "the name of {} must end in .toml, .yaml, .yml, .json or .hjson",
                file.string());
  }
  try {
    suffix == ".toml" ? check_toml(file, invocation.json)
                      : print_translation(file, is_yaml, invocation.json);
  } catch (const Error& error) {
    // Here the file is what is judged, and no part of the call.
    throw Error(SK_ERROR_DAMAGED, "{}", error.what());
  }
  return kExitGood;
}

}  // namespace shardkeep
