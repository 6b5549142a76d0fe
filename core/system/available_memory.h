#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

namespace shardkeep {

// How many more bytes this process could get without swapping or being killed: the least of what
// the host and each of its control groups have left. `root` holds /proc and /sys.
std::optional<std::uint64_t> available_memory(const std::filesystem::path& root = "/");

}  // namespace shardkeep
