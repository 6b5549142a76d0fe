// What ranks tell `shardkeep supervise` on their host, by adding lines to a file that it names in
// their environment. Launchers pass that on, but no descriptor.
#pragma once

#include <filesystem>
#include <vector>

#include "system/process.h"

namespace shardkeep {

inline constexpr const char* kSupervisorVariable = "SHARDKEEP_SUPERVISOR";

struct RankNews {
  std::vector<int> signals;  // on which it saves and stops from now on
  bool has_stopped = false;  // with its step committed
  Process process;
};

bool is_supervised();
// Does nothing without one.
void tell_supervisor(const RankNews& news);
std::vector<RankNews> read_rank_news(const std::filesystem::path& file);

}  // namespace shardkeep
