// The commands of the `shardkeep` program. Each prints its report and returns the exit status.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "store/file_system.h"

namespace shardkeep {

inline constexpr int kExitGood = 0;
inline constexpr int kExitBad = 1;  // a checkpoint or a plugin
inline constexpr int kExitWrongCall = 2;

struct Invocation {
  std::optional<std::string> path;
  std::optional<std::string> config;
  bool json = false;
  bool all = false;
  std::vector<int> rank_counts{1, 2, 3, 4};
  std::vector<std::string> only;
  double timeout_seconds = 30;
};

int list_plugins(const Invocation& invocation);
int check_plugin(const Invocation& invocation);
int list_checkpoints(const Invocation& invocation);
int verify_checkpoints(const Invocation& invocation);
int show_status(const Invocation& invocation);

}  // namespace shardkeep
