#include "preemption/supervision.h"

#include <unistd.h>

#include <cstdlib>
#include <fstream>
#include <sstream>

namespace shardkeep {

// Slurm and DeepSpeed may copy the variable to a host that has no such file.
bool is_supervised() {
  const char* const file = std::getenv(kSupervisorVariable);
  return file != nullptr && ::access(file, W_OK) == 0;
}

void tell_supervisor(const RankNews& news) {
  const std::optional<Process> own = is_supervised() ? find_process(::getpid()) : std::nullopt;
  if (!own) return;
  std::ofstream(std::getenv(kSupervisorVariable), std::ios::app) << fmt::format(
      "{} {} {:d} {}\n", own->id, own->started, news.has_stopped, fmt::join(news.signals, " "));
}

std::vector<RankNews> read_rank_news(const std::filesystem::path& file) {
  std::vector<RankNews> all;
  std::ifstream lines(file);
  for (std::string line; std::getline(lines, line) && !lines.eof();) {
    std::istringstream fields(line);
    RankNews news;
    if (!(fields >> news.process.id >> news.process.started >> news.has_stopped)) continue;
    for (int signal = 0; fields >> signal;) news.signals.push_back(signal);
    all.push_back(std::move(news));
  }
  return all;
}

}  // namespace shardkeep
