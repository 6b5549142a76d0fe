// The commands of the `shardkeep` program. Each prints its report and returns the exit status.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "config/config.h"
#include "export/export.h"

namespace shardkeep {

inline constexpr int kExitGood = 0;
inline constexpr int kExitBad = 1;  // a checkpoint, a plugin or a file; also a difference
inline constexpr int kExitWrongCall = 2;

struct Invocation {
  std::optional<std::string> path;
  std::string second_path;
  std::optional<std::string> config;
  bool json = false;

  std::optional<std::string> object;
  Names keys;

  bool all = false;
  std::string submodule;
  bool merges_adapter = false;
  std::optional<std::string> base;
  std::optional<std::string> dtype;
  std::uint64_t max_file_bytes = kMaxExportFileBytes;
  std::int64_t step = 0;
  std::optional<std::string> sources;

  std::vector<int> rank_counts{1, 2, 3, 4};
  Names only;
  double timeout_seconds = 30;

  Names command;
  std::string packages = "{}";  // JSON, of what only Python can find
};

Config read_config(const Invocation& invocation);
// The path that was given, or else checkpoint.dir.
Path chosen_path(const Invocation& invocation);
// Absolute. A link to a file keeps its name and its neighbours, as in Hugging Face's cache.
Path given_path(const Path& path);

int list_checkpoints(const Invocation& invocation);
int inspect_checkpoint(const Invocation& invocation);
int verify_checkpoints(const Invocation& invocation);
int diff_checkpoints(const Invocation& invocation);
int export_model(const Invocation& invocation);
int import_safetensors(const Invocation& invocation);
int show_config(const Invocation& invocation);
int examine_setup(const Invocation& invocation);
int show_status(const Invocation& invocation);
int supervise_launcher(const Invocation& invocation);
int list_plugins(const Invocation& invocation);
int check_plugin(const Invocation& invocation);

}  // namespace shardkeep
