#pragma once

#include <filesystem>

namespace shardkeep {

// The library is in its lib/ and the CLI in its bin/, so one rule serves both.
std::filesystem::path installed_tree();

}  // namespace shardkeep
