#include "config/keys.h"

#include <array>
#include <map>
#include <set>

#include "shardkeep/plugin.h"
#include "state/precision.h"
#include "system/signals.h"

namespace shardkeep {
namespace {

constexpr std::int64_t kMinPoolMib = 4;
constexpr std::int64_t kMaxPoolMib = std::int64_t{1} << 30;

Option read_option(std::string_view key, const toml::node& node) {
  std::ostringstream json;
  json << toml::json_formatter(node);
  Option option{.key = std::string(key), .type = SK_OPTION_JSON, .text = json.str()};
  if (const auto* boolean = node.as_boolean()) {
    option.type = SK_OPTION_BOOLEAN;
    option.integer = boolean->get() ? 1 : 0;
  } else if (const auto* integer = node.as_integer()) {
    option.type = SK_OPTION_INTEGER;
    option.integer = integer->get();
  } else if (const auto* real = node.as_floating_point()) {
    option.type = SK_OPTION_REAL;
    option.real = real->get();
  } else if (const auto* text = node.as_string()) {
    option.type = SK_OPTION_STRING;
    option.text = text->get();
  }
  return option;
}

std::vector<int> read_signals(const Setting& setting) {
  constexpr std::string_view kExpected =
      "true, false, or names among SIGTERM, SIGUSR1, SIGUSR2, SIGHUP and SIGXCPU";
  if (setting.node().is_boolean()) {
    return setting.boolean() ? std::vector{SIGUSR1, SIGTERM} : std::vector<int>();
  }
  if (!setting.node().is_string() && !setting.node().is_array()) setting.refuse(kExpected);
  std::set<int> signals;
  for (const std::string& given : setting.texts()) {
    const auto& known = preemption_signals();
    const auto found = std::find_if(known.begin(), known.end(), [&](const auto& signal) {
      const std::string name = fold_name(signal.first);
      return name == fold_name(given) || name == "sig" + fold_name(given);
    });
    if (found == known.end()) setting.refuse(kExpected);
    signals.insert(found->second);
  }
  return {signals.begin(), signals.end()};
}

std::int64_t read_count(const Setting& setting) {
  return setting.integer(1, INT64_MAX, "a whole number from 1");
}

// `./dev docs` makes the manual's entry for each key of the comment above it.
constexpr std::array kKeys{
    // The strategy, which must agree with the engine. Letter case and `-` against `_` do not
    // matter.
    // Default: `"auto"`
    Key{"strategy", "name", [](const Setting& s, Config& c) { c.strategy = fold_name(s.text()); }},
    // Folders that are searched in order, before the installed plugins. One that does not exist is
    // skipped.
    // Default: none
    Key{"strategy", "plugin_dirs", [](const Setting& s, Config& c) { c.plugin_dirs = s.paths(); }},
    // A table that is handed to the named strategy.
    // Default: none
    Key{"strategy", "options",
        [](const Setting& s, Config& c) {
          if (!s.node().is_table()) s.refuse("a table");
          for (const auto& [key, node] : *s.node().as_table()) {
            c.options.push_back(read_option(key.str(), node));
          }
        }},
    // For `keeper.shard`: the names of the module classes that are gathered and reduced as one.
    // Default: none
    Key{"strategy", "units", [](const Setting& s, Config& c) { c.units = s.texts(); }},
    // For `keeper.shard`: a module with this many elements, not counting the units in it, is a unit
    // too.
    // Default: 4,000,000, unless units are chosen
    Key{"strategy", "unit_size",
        [](const Setting& s, Config& c) {
          c.unit_size = s.integer(1, INT64_MAX, "a whole number of elements from 1");
        }},
    // For `keeper.shard`: the dtype of the forward and the backward, `"bf16"`, `"fp16"` or
    // `"fp32"`. You may also write `"bfloat16"` and so on.
    // Default: each parameter's dtype
    Key{"strategy", "compute",
        [](const Setting& s, Config& c) {
          const Precision* found = find_precision(s.node().value_or(std::string()));
          if (found == nullptr) s.refuse(R"("bf16", "fp16" or "fp32")");
          c.compute_dtype = found->dtype;
        }},
    // The run's directory, where `save()` writes and `load()` looks when they get no path. It may
    // be a URL, such as `"s3://bucket/run"`. Rank 0's value counts for all ranks.
    // Default: `checkpoints` in the working directory
    Key{"checkpoint", "dir",
        [](const Setting& s, Config& c) {
          c.checkpoint_dir = s.path_or_url();
          c.names_checkpoint_dir = true;
        }},
    // A fast folder on each host, such as one under `/dev/shm`. A checkpoint of the run commits
    // there first, and is copied to `dir` in the background. Rank 0's value counts for all ranks.
    // Default: none
    Key{"checkpoint", "local_dir", [](const Setting& s, Config& c) { c.local_dir = s.path(); }},
    // The most checkpoints that `local_dir` holds at once, from 2. A save waits until there is
    // room.
    // Default: 3
    Key{"checkpoint", "local_copies",
        [](const Setting& s, Config& c) {
          c.local_copies = s.integer(2, INT32_MAX, "a whole number from 2");
        }},
    // Checkpoints stay in `local_dir`, each part on the host that wrote it. Only the job's last,
    // and those that `keep_every_steps` or `keep_best` may keep, are copied to `dir`. Rank 0's
    // value counts for all ranks.
    // Default: false
    Key{"checkpoint", "local_only",
        [](const Setting& s, Config& c) { c.is_local_only = s.boolean(); }},
    // How many of the newest checkpoints are kept.
    // Default: all, or 1 beside another rule
    Key{"checkpoint", "keep",
        [](const Setting& s, Config& c) {
          c.retention.newest =
              s.integer(1, INT64_MAX, "a whole number from 1 (leave it out to keep all)");
        }},
    // How many of the best checkpoints are kept too. It needs `metric` and `best`. A tie goes to
    // the earlier checkpoint.
    // Default: none
    Key{"checkpoint", "keep_best",
        [](const Setting& s, Config& c) { c.retention.best = read_count(s); }},
    // The metric that `keep_best` goes by. It comes from `keeper.set_metrics`, or from a Trainer's
    // evaluation.
    // Default: none
    Key{"checkpoint", "metric", [](const Setting& s, Config& c) { c.retention.metric = s.text(); }},
    // Whether the `"lowest"` or the `"highest"` value is best. You may also write `"min"` or
    // `"max"`.
    // Default: none
    Key{"checkpoint", "best",
        [](const Setting& s, Config& c) {
          const std::map<std::string, bool> ends{
              {"lowest", false}, {"min", false}, {"highest", true}, {"max", true}};
          const auto found = ends.find(fold_name(s.node().value_or(std::string())));
          if (found == ends.end()) s.refuse(R"("lowest" or "highest")");
          c.retention.higher_is_better = found->second;
        }},
    // Keeps, for good, the first checkpoint at or after each multiple of this many steps.
    // Default: none
    Key{"checkpoint", "keep_every_steps",
        [](const Setting& s, Config& c) { c.retention.every_steps = read_count(s); }},
    // Saves automatically at each multiple of this many steps.
    // Default: never
    Key{"checkpoint", "every_steps",
        [](const Setting& s, Config& c) { c.automatic.every_steps = read_count(s); }},
    // Saves automatically when this long has passed since the last save.
    // Default: never
    Key{"checkpoint", "every_minutes",
        [](const Setting& s, Config& c) { c.automatic.every_minutes = s.duration("minutes"); }},
    // Tries a save after the first step and throws it away, so that a bad path or hook fails early.
    // Default: `false`
    Key{"checkpoint", "trial_save",
        [](const Setting& s, Config& c) { c.automatic.trial = s.boolean(); }},
    // Saves and stops on a signal. `true` means SIGTERM and SIGUSR1. A list may also name SIGUSR2,
    // SIGHUP and SIGXCPU, with or without `SIG`.
    // Default: `false`
    Key{"checkpoint", "save_on_signal",
        [](const Setting& s, Config& c) { c.automatic.signals = read_signals(s); }},
    // With `false`, a load does not check the files that Trainer or your save hooks wrote, so you
    // may edit or delete them. Set it before the save if that is to include the weights.
    // Default: `true`
    Key{"checkpoint", "verify_hook_files",
        [](const Setting& s, Config& c) { c.verifies_hook_files = s.boolean(); }},
    // Whether all ranks write the weights of a checkpoint's `save_pretrained` afterwards, as a
    // [joint file](saving.md#joint-files). With `true` that goes for save hooks too. With `false`
    // the ranks also write a checkpoint that is one file through rank 0.
    // Default: only for a Trainer
    Key{"checkpoint", "joint_files",
        [](const Setting& s, Config& c) { c.writes_joint_files = s.boolean(); }},
    // With `false`, pruning keeps the previous checkpoint too, since the newest may not have left
    // this host yet.
    // Default: by the kind of mount
    Key{"checkpoint", "trust_fsync",
        [](const Setting& s, Config& c) { c.trusts_fsync = s.boolean(); }},
    // Whether a resume reads an iterable dataset again from the start of its pass if its own state
    // lacks something, such as a shuffle buffer. With `false` it goes on at once, but not exactly.
    // Default: `true`
    Key{"checkpoint", "reread_streams",
        [](const Setting& s, Config& c) { c.rereads_streams = s.boolean(); }},
    // Whether Shardkeep refuses weights, or shards of them, that differ between the ranks that hold
    // them. Set it to `false` if one rank's will do for all, as with local SGD.
    // Default: `true`
    Key{"checkpoint", "check_replicas",
        [](const Setting& s, Config& c) { c.checks_replicas = s.boolean(); }},
    // With `"copy"`, `save` returns once every rank's state is copied. With `"lazy"` it returns at
    // once, and the copy runs beside the next forward and backward, so leave the tracked state
    // alone until the next step.
    // Default: `"copy"`
    Key{"checkpoint", "snapshot",
        [](const Setting& s, Config& c) {
          const std::string mode = fold_name(s.node().value_or(std::string()));
          if (mode != "copy" && mode != "lazy") s.refuse(R"("copy" or "lazy")");
          c.lazy = mode == "lazy";
        }},
    // With `true`, `Accelerator.save_state` and a Trainer go on as after `keeper.save`, before the
    // commit and so before the folder exists.
    // Default: `false`
    Key{"checkpoint", "asynchronous",
        [](const Setting& s, Config& c) { c.asynchronous = s.boolean(); }},
    // The most memory, in MiB from 4, that one rank takes for its copy of the state. By default a
    // host's ranks share half of what is available within the container's limit, and each takes
    // only what its state needs. With more state than that, the copy waits for the disk. Copies
    // of [buffers](saving.md#saving-from-one-rank) count against it.
    // Default: by the host's memory
    Key{"checkpoint", "pool_mib",
        [](const Setting& s, Config& c) {
          c.pool_mib = s.integer(kMinPoolMib, kMaxPoolMib, "a whole number of MiB from 4 to 2^30");
        }},
    // The seconds to wait for a live rank to become ready for a save or a load, and before a stall
    // is reported. It also limits a wait for a GPU and, with a minimum of 60, a write that makes no
    // progress.
    // Default: 120
    Key{"control", "timeout",
        [](const Setting& s, Config& c) { c.timeout_seconds = s.duration("seconds"); }},
    // Whether a rank waits for the others before it queues a collective, which makes a save from
    // one rank safe on GPUs. Set it to `false` only if all ranks always make Shardkeep's calls. On
    // a GPU, a call that another rank has run past is then refused.
    // Default: `true`
    Key{"control", "gate", [](const Setting& s, Config& c) { c.gate = s.boolean(); }},
    // Whether a save, a load or an export that has kept a rank waiting for a second shows a
    // progress bar, if standard error is a terminal. One rank shows it, mostly for its own part of
    // the work.
    // Default: `true`
    Key{"control", "progress", [](const Setting& s, Config& c) { c.shows_progress = s.boolean(); }},
    // The name or the address of the network interface on which rank 0 listens for other hosts.
    // Default: Gloo's or NCCL's
    Key{"control", "interface", [](const Setting& s, Config& c) { c.interface = s.text(); }},
    // The TCP port on which it listens. Several keepers of one job can share it.
    // Default: any free one
    Key{"control", "port",
        [](const Setting& s, Config& c) {
          c.port = static_cast<int>(s.integer(1, UINT16_MAX, "a whole number from 1 to 65535"));
        }},
};

}  // namespace

std::span<const Key> keys() { return kKeys; }

}  // namespace shardkeep
