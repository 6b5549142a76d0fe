#include "cli/arguments.h"

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <algorithm>

#include "format/manifest.h"
#include "system/installation.h"

namespace shardkeep {
namespace {

// Each is a thread.
constexpr int kMostRanksChecked = 64;
constexpr const char* kReadable = "A checkpoint, a run's directory, or safetensors";

// CLI11 knows the units, but takes only whole numbers.
std::string to_bytes(const std::string& size) {
  const std::size_t end = std::min(size.find_first_not_of("0123456789."), size.size());
  const std::optional<double> number = parse_number(size.substr(0, end));
  std::string unit = "1" + size.substr(end);
  if (!number || !CLI::AsSizeValue(true)(unit).empty()) {
    throw CLI::ValidationError(fmt::format("'{}' is not a size such as 500MB or 1.5GiB", size));
  }
  return fmt::format("{:.0f}", *number * std::stod(unit));
}

class Arguments {
 public:
  explicit Arguments(Invocation& invocation) : given_(invocation) {
    app_.footer(
        "A run's directory stands for its newest checkpoint.\n"
        "`shardkeep COMMAND --help` has examples.\n"
        "Exit status: 0 if all is good, 1 for a bad checkpoint, plugin or file, 2 for a wrong "
        "call.");
    app_.set_version_flag("--version", SHARDKEEP_VERSION);
    app_.add_flag_callback(
        "--prefix", [] { throw CLI::CallForVersion(installed_tree().string(), kExitGood); },
        "Print the installed tree, for CMAKE_PREFIX_PATH, and exit");
    app_.require_subcommand(0, 1);
    add_reports();
    add_export();
    add_import();
    add_setup();
    add_plugins();
    for (const auto& [command, run] : commands_) {
      command->add_flag("--json", given_.json, "Print the report as JSON");
    }
    add_supervise();
  }

  std::function<int(const Invocation&)> parse(int argc, char** argv) {
    // What follows is another program's, whatever it looks like.
    if (const Names words(argv + 1, argv + argc);
        words.size() > 1 && words[0] == "supervise" &&
        (words[1] == "--" || !words[1].starts_with('-'))) {
      given_.command.assign(words.begin() + (words[1] == "--" ? 2 : 1), words.end());
      return supervise_launcher;
    }
    try {
      app_.parse(argc, argv);
    } catch (const CLI::Success& request) {
      app_.exit(request);
      return [](const Invocation&) { return kExitGood; };
    } catch (const CLI::ParseError& error) {
      given_.json = std::count(argv, argv + argc, std::string_view("--json")) > 0;
      throw explain(error);
    }
    for (const auto& [command, run] : commands_) {
      if (*command) return run;
    }
    fmt::print(stderr, "{}", app_.help());
    return [](const Invocation&) { return kExitWrongCall; };
  }

 private:
  Error explain(const CLI::ParseError& error) const {
    Names names;
    for (const auto& [command, run] : commands_) {
      const std::string& name = names.emplace_back(command->get_name());
      if (*command) return {SK_ERROR_CALL, "{}; see `shardkeep {} --help`", error.what(), name};
    }
    const Names rest = app_.remaining();
    if (rest.empty() || rest[0].starts_with('-') || rest[0] == "help") {
      return {SK_ERROR_CALL, "{}; see `shardkeep --help`", error.what()};
    }
    return {SK_ERROR_CALL, "there is no command '{}'; did you mean '{}'?", rest[0],
            nearest(rest[0], names)};
  }

  CLI::App& add(const char* name, int (*run)(const Invocation&), const char* summary,
                const Names& examples, const std::string& notes = "") {
    CLI::App* command = app_.add_subcommand(name, summary);
    command->footer(fmt::format("{}Examples:\n  shardkeep {}", notes.empty() ? "" : notes + "\n\n",
                                fmt::join(examples, "\n  shardkeep ")));
    commands_.emplace_back(command, run);
    return *command;
  }

  void add_config(CLI::App& command) {
    command.add_option("--config", given_.config,
                       "The TOML file (default: $SHARDKEEP_CONFIG, else ./shardkeep.toml)");
  }

  void add_optional_path(CLI::App& command, const std::string& what) {
    command.add_option("path", given_.path, what + " (default: checkpoint.dir)");
    add_config(command);
  }

  void add_selection(CLI::App& command, const char* object) {
    command.add_option("--object", given_.object, object);
    command
        .add_option("--keys", given_.keys,
                    "Only the keys that match this shell pattern; repeatable")
        ->allow_extra_args(false);
  }

  void add_reports() {
    add_optional_path(add("ls", list_checkpoints, "List a run's checkpoints, oldest first",
                          {"ls", "ls runs/gpt --json"}),
                      "A run's directory, or a checkpoint");

    CLI::App& inspect =
        add("inspect", inspect_checkpoint, "Show a checkpoint's objects, files and tensors",
            {"inspect checkpoints/checkpoint-400",
             "inspect checkpoints --object model --keys '*lora*'"});
    add_optional_path(inspect, kReadable);
    add_selection(inspect, "List only this object's tensors");

    CLI::App& verify = add("verify", verify_checkpoints,
                           "Check every byte of a checkpoint, or a Hugging Face folder's layout",
                           {"verify checkpoints --all", "verify my-model/"});
    add_optional_path(verify, kReadable);
    verify.add_flag("--all", given_.all, "In a run's directory, check all and not the newest");

    CLI::App& diff =
        add("diff", diff_checkpoints, "Show which tensors differ, and by how much",
            {"diff checkpoints/checkpoint-300 checkpoints/checkpoint-400 --object model",
             "diff checkpoints my-model/"},
            "The exit status is 1 if they differ.");
    diff.add_option("first", given_.path, kReadable)->required();
    diff.add_option("second", given_.second_path, "Another")->required();
    add_selection(diff, "Compare only this object");
  }

  void add_export() {
    CLI::App& command = add(
        "export", export_model, "Write a model as a folder for from_pretrained()",
        {"export checkpoints my-model/ --dtype bf16", "export checkpoints my-ema/ --object ema",
         "export checkpoints merged/ --merge-adapter",
         "export checkpoints/checkpoint-400 head/ --keys 'lm_head.*'"},
        "A model of transformers or diffusers gets its config, and one of PEFT becomes an adapter\n"
        "folder. With --keys, the export has only those tensors, under their stored keys.");
    command.add_option("checkpoint", given_.path, "A checkpoint, or a run's directory")->required();
    command.add_option("out", given_.second_path, "The folder, whose earlier export is replaced")
        ->required();
    add_selection(command, "The object to export (default: the model)");
    CLI::Option* const keys = command.get_option("--keys");
    command
        .add_option("--submodule", given_.submodule,
                    "Export only this module of the model, such as text_encoder")
        ->excludes(keys);
    CLI::Option* const merge =
        command
            .add_flag("--merge-adapter", given_.merges_adapter,
                      "Write the whole model, with its PEFT adapter merged into the weights")
            ->excludes(keys);
    command
        .add_option("--base", given_.base,
                    "The base model to merge into, if the checkpoint has left it out")
        ->needs(merge);
    command.add_option("--dtype", given_.dtype,
                       "Round floating-point tensors to bf16, fp16 or fp32");
    command
        .add_option("--max-file-size", given_.max_file_bytes,
                    "Start a new file at this size, such as 500MB or 2GiB (default: 5GB)")
        ->transform(to_bytes)
        ->check(CLI::Range(std::int64_t{1}, kMaxCount).description(""))
        ->type_name("SIZE");
  }

  void add_import() {
    CLI::App& command = add(
        "import", import_safetensors, "Make a checkpoint of another tool's files",
        {"import my-model/ checkpoints/checkpoint-0",
         "import run/checkpoint-400 new/checkpoint-400"},
        "Sources:\n"
        "  safetensors  a file or folder of transformers, diffusers or PEFT\n"
        "These need the `shardkeep` command of the Python package, which reads them with torch:\n"
        "  accelerate   a folder of save_state()\n"
        "  trainer      a checkpoint-N of Trainer\n"
        "  deepspeed    a tag's folder, or its parent\n"
        "  dcp          a folder of torch.distributed.checkpoint\n"
        "  torch        a .pt, .pth, .bin or .ckpt file, or a folder with pytorch_model.bin");
    command.add_option("source", given_.path, "It is only read")->required();
    command.add_option("out", given_.second_path, "A new or empty folder")->required();
    command.add_option("--object", given_.object, "The name of the weights (default: model)");
    // For the Python package, which asks transformers how to convert the keys.
    command.add_option("--sources", given_.sources)->group("");
    command.add_option("--step", given_.step, "The step (default: the source's, else 0)")
        ->check(CLI::Range(std::int64_t{0}, kMaxCount).description(""));
    command.add_flag("--allow-pickle")->description("Let the source's pickles run their code");
  }

  void add_setup() {
    CLI::App& doctor =
        add("doctor", examine_setup, "Check the installation and a run's directory before a job",
            {"doctor", "doctor /scratch/runs/gpt", "doctor s3://my-bucket/runs/gpt --json"},
            "It writes a small file there, and removes it again. The exit status is 1 if a job\n"
            "would fail.");
    add_optional_path(doctor, "A run's directory, which need not exist");
    doctor.add_option("--packages", given_.packages)->group("");  // for the Python package
    add("config", show_config, "Check a shardkeep.toml, or print the one that matches an engine's",
        {"config shardkeep.toml", "config accelerate.yaml > shardkeep.toml",
         "config ds_config.json > shardkeep.toml"})
        .add_option("file", given_.path, "A shardkeep.toml, Accelerate's YAML or DeepSpeed's JSON")
        ->required();
    add_optional_path(add("status", show_status, "Show what each rank of a live job is doing",
                          {"status", "status runs/gpt --json"}),
                      "A run's directory");
  }

  void add_supervise() {
    add("supervise", supervise_launcher,
        "Run a launcher, and give its ranks time to save on a signal",
        {"supervise torchrun --nproc-per-node 8 train.py", "supervise deepspeed train.py"},
        "The signals of checkpoint.save_on_signal go straight to the ranks on this host. The exit\n"
        "status is 75 if they have saved and stopped, and otherwise the command's.")
        .add_option("command", given_.command, "The launcher and its arguments");
  }

  void add_plugins() {
    add_config(add("plugins", list_plugins, "List the strategy plugins that are found",
                   {"plugins", "plugins --config runs/shardkeep.toml"}));
    CLI::App& check =
        add("check-plugin", check_plugin, "Test a strategy or a store plugin for conformance",
            {"check-plugin build/mine.so", "check-plugin mine.so --ranks 2,8",
             "check-plugin store.so --url mine://bucket/trial"});
    check.add_option("file", given_.path, "The plugin's .so file")->required();
    check.add_option("--config", given_.config, "A TOML file with its [strategy.options]");
    check.add_option("--url", given_.second_path, "For a store: a place where it may write");
    check.add_option("--ranks", given_.rank_counts, "The numbers of ranks to try")
        ->delimiter(',')
        ->allow_extra_args(false)
        ->check(CLI::Range(1, kMostRanksChecked))
        ->capture_default_str();
    check.add_option("--only", given_.only, "The checks to run (default: all)")
        ->delimiter(',')
        ->allow_extra_args(false);
    check.add_option("--timeout", given_.timeout_seconds, "Seconds that each check may take")
        ->check(CLI::Range(0.001, 86400.0))
        ->capture_default_str();
  }

  Invocation& given_;
  CLI::App app_{"Inspects, checks, exports and imports Shardkeep's checkpoints.", "shardkeep"};
  std::vector<std::pair<CLI::App*, int (*)(const Invocation&)>> commands_;
};

}  // namespace

std::function<int(const Invocation&)> parse_arguments(int argc, char** argv,
                                                      Invocation& invocation) {
  return Arguments(invocation).parse(argc, argv);
}

}  // namespace shardkeep
