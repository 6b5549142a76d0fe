#include "system/available_memory.h"

#include <algorithm>
#include <fstream>
#include <sstream>
#include <string>

namespace shardkeep {
namespace {

// Where one version of control groups keeps its numbers.
struct GroupFiles {
  const char* mount;
  const char* limit;
  const char* usage;
  const char* prefix;  // of those keys in memory.stat that include the subgroups
};

constexpr GroupFiles kVersion1{"sys/fs/cgroup/memory", "memory.limit_in_bytes",
                               "memory.usage_in_bytes", "total_"};
constexpr GroupFiles kVersion2{"sys/fs/cgroup", "memory.max", "memory.current", ""};

// The number that follows `key` at the start of a line, or with no key the file's first.
std::optional<std::uint64_t> number_in(const std::filesystem::path& path,
                                       const std::string& key = "") {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    std::uint64_t number = 0;
    if (line.starts_with(key) && std::istringstream(line.substr(key.size())) >> number) {
      return number;
    }
  }
  return std::nullopt;
}

std::optional<std::uint64_t> room_in(const std::filesystem::path& group, const GroupFiles& files) {
  const std::optional<std::uint64_t> limit = number_in(group / files.limit);
  if (!limit) return std::nullopt;
  std::uint64_t used = number_in(group / files.usage).value_or(0);
  // The page cache is charged too, but gives way.
  for (const std::string key : {"active_file ", "inactive_file "}) {
    used -= std::min(used, number_in(group / "memory.stat", files.prefix + key).value_or(0));
  }
  return *limit - std::min(*limit, used);
}

}  // namespace

std::optional<std::uint64_t> available_memory(const std::filesystem::path& root) {
  std::optional<std::uint64_t> least = number_in(root / "proc/meminfo", "MemAvailable:");
  if (least) *least <<= 10;

  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string id, controllers, name; std::getline(groups, id, ':') &&
                                          std::getline(groups, controllers, ':') &&
                                          std::getline(groups, name);) {
    if (!controllers.empty() && controllers.find("memory") == std::string::npos) continue;
    const GroupFiles& files = controllers.empty() ? kVersion2 : kVersion1;
    // A parent's limit binds too, and a container may see its own group as the topmost.
    for (auto group = std::filesystem::path(name).relative_path();; group = group.parent_path()) {
      const std::optional<std::uint64_t> room = room_in(root / files.mount / group, files);
      if (room && (!least || *room < *least)) least = room;
      if (group.empty()) break;
    }
  }
  return least;
}

}  // namespace shardkeep
