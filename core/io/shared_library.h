// Plugins' files, of either kind.
#pragma once

#include <string>
#include <vector>

#include "io/files.h"

namespace shardkeep {

inline constexpr const char* kStrategyEntry = "shardkeep_plugin_v";
inline constexpr const char* kStoreEntry = "shardkeep_store_v";

// The directories to search: those given, and then that of the installed plugins.
std::vector<Path> plugin_directories(std::vector<Path> given);
// A directory need not exist.
std::vector<Path> libraries_in(Files& files, const Path& directory);

// The symbols that it defines, found without running it. Throws an Error with SK_ERROR_PLUGIN.
std::vector<std::string> exported_symbols(Files& files, const Path& file);
// Whether it has an entry point of that kind, for any ABI. False if that cannot be told.
bool has_entry(Files& files, const Path& file, const std::string& kind);

// Loads it for good, and gives its entry point of that kind. Throws if it has none for this ABI.
void* find_entry(Files& files, const Path& file, const std::string& kind);
// Throws if the plugin may count on what this core does not lend.
void check_abi_minor(std::uint32_t minor);

}  // namespace shardkeep
