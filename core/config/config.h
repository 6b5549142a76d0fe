// shardkeep.toml. keys.cpp describes each key.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "io/file_system.h"
#include "retention/retention.h"

namespace shardkeep {

inline constexpr std::string_view kAutoStrategy = "auto";
inline constexpr const char* kDefaultSharding = "full_shard";  // what "auto" shards with

struct Option {
  std::string key;
  std::uint32_t type = 0;  // SK_OPTION_*
  std::string text;        // for every type, so that ranks can compare options
  std::int64_t integer = 0;
  double real = 0;
};

// The saves that nobody calls for. Zero stands for never.
struct Automatic {
  std::int64_t every_steps = 0;
  double every_minutes = 0;
  bool trial = false;
  std::vector<int> signals;  // sorted

  bool is_on() const { return every_steps > 0 || every_minutes > 0 || trial || !signals.empty(); }
};

// Paths are absolute.
struct Config {
  std::string source = "the configuration";  // for messages

  std::string strategy{kAutoStrategy};  // folded
  std::vector<Path> plugin_dirs;
  std::vector<Option> options;
  std::vector<std::string> units;  // classes
  std::optional<std::int64_t> unit_size;
  std::string compute_dtype;  // as safetensors spells it; empty for each parameter's own

  Path checkpoint_dir = absolute_path("checkpoints");
  bool names_checkpoint_dir = false;
  Path local_dir;  // empty for none
  std::int64_t local_copies = 3;
  bool is_local_only = false;
  Retention retention;
  Automatic automatic;
  bool verifies_hook_files = true;
  std::optional<bool> writes_joint_files;  // only for a stock Trainer, unless it is set
  std::optional<bool> trusts_fsync;        // by the kind of mount, unless it is set
  bool checks_replicas = true;
  bool rereads_streams = true;
  bool lazy = false;
  bool asynchronous = false;
  std::int64_t pool_mib = 0;  // for a share of the memory that is available

  double timeout_seconds = 120;
  bool gate = true;
  bool shows_progress = true;
  std::string interface;
  int port = 0;
};

// Each throws an Error that names the place and the cause of a mistake.
Config read_config_file(FileSystem& files, const Path& path);
Config read_config_json(std::string_view json);
// $SHARDKEEP_CONFIG, else ./shardkeep.toml, else the defaults.
Config read_default_config(FileSystem& files);

}  // namespace shardkeep
