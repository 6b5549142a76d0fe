#include "system/process.h"

#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <fstream>

#include "system/host.h"

namespace shardkeep {
namespace {

std::string own_container() {
  struct stat info {};
  ::stat("/proc/self/ns/pid", &info);
  return std::to_string(info.st_ino);
}

}  // namespace

std::optional<Process> find_process(pid_t id) {
  constexpr std::size_t kStartedField = 19;
  std::string line;
  std::getline(std::ifstream(fmt::format("/proc/{}/stat", id)), line);
  // The name before it may have any character.
  const Names fields = split_at(line.substr(line.rfind(')') + 1), ' ');
  if (fields.size() <= kStartedField || fields[0] == "Z") return std::nullopt;
  return Process{id, std::stoi(fields[1]), std::stoull(fields[kStartedField])};
}

bool is_running(const Process& process) {
  errno = 0;
  const std::optional<Process> now = find_process(process.id);
  // A look may also fail for want of a descriptor.
  return now ? now->started == process.started : errno == EMFILE;
}

Names command_line_of(pid_t id) {
  std::ifstream file(fmt::format("/proc/{}/cmdline", id));
  Names words;
  for (std::string word; std::getline(file, word, '\0');) words.push_back(word);
  return words;
}

std::string process_identity() {
  return fmt::format("{} {} {} {}", boot_id(), own_container(), ::getpid(), host_name());
}

Whereabouts find_whereabouts(std::string_view identity) {
  const Names fields = split_at(identity, ' ');
  if (fields.size() < 3 || fields[0] != boot_id()) return Whereabouts::kOtherHost;
  const auto id = static_cast<pid_t>(std::strtol(fields[2].c_str(), nullptr, 10));
  const bool has_ended =
      fields[1] == own_container() && id > 0 && ::kill(id, 0) != 0 && errno == ESRCH;
  return has_ended ? Whereabouts::kEnded : Whereabouts::kThisHost;
}

}  // namespace shardkeep
