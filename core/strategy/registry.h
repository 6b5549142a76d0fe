// Finding plugins. One is found by lying in a searched directory, and in no other way.
#pragma once

#include <string>
#include <vector>

#include "base/text.h"
#include "io/file_system.h"
#include "shardkeep/plugin.h"

namespace shardkeep {

// The distributed type of the models that a plugin shards itself.
inline std::string own_distributed_type(const std::string& plugin) {
  return "sharded_by_" + plugin;
}

struct LoadedPlugin {
  Path file;
  std::string name;  // folded
  std::string summary;
  Names distributed_types;
  sk_plugin hooks{};

  bool serves(const std::string& distributed_type) const;
};

// Runs the code of the file. Throws if it is no usable plugin.
LoadedPlugin load_plugin(FileSystem& files, const Path& file);

struct Registry {
  std::vector<Path> searched;
  // In the order of the search. A plugin hides those of its name in later directories.
  std::vector<LoadedPlugin> plugins;
  // A message for each .so file that cannot be used.
  Names problems;

  // Searches `directories`, then the installed plugins. A directory need not exist.
  static Registry scan(FileSystem& files, std::vector<Path> directories);

  // "Found ... Looked in ...", to end a message with.
  std::string describe_search(FileSystem& files) const;
};

}  // namespace shardkeep
