// What Linux tells of the processes on this host.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "base/text.h"

namespace shardkeep {

struct Process {
  pid_t id = 0;
  pid_t parent = 0;
  std::uint64_t started = 0;  // tells it from a later one with the same id
};

// Nothing if it has ended.
std::optional<Process> find_process(pid_t id);
bool is_running(const Process& process);
Names command_line_of(pid_t id);

// Names this process among those of all hosts.
std::string process_identity();

enum class Whereabouts { kOtherHost, kThisHost, kEnded };
// That it has ended can be told only from within its container.
Whereabouts find_whereabouts(std::string_view identity);

}  // namespace shardkeep
