// shardkeep.toml. docs/configuration.md describes each key.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "store/file_system.h"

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
  std::optional<std::int64_t> keep;
  bool lazy = false;
  bool asynchronous = false;
  std::int64_t pool_mib = 4096;

  double timeout_seconds = 120;
};

// Each throws an Error that names the place and the cause of a mistake.
Config read_config_file(FileSystem& files, const Path& path);
Config read_config_json(std::string_view json);
// $SHARDKEEP_CONFIG, else ./shardkeep.toml, else the defaults.
Config read_default_config(FileSystem& files);

}  // namespace shardkeep
