#include "strategy/registry.h"

#include <algorithm>
#include <mutex>

#include "base/error.h"
#include "base/given.h"
#include "config/config.h"
#include "io/shared_library.h"
#include "strategy/strategy.h"

namespace shardkeep {
namespace {

void add(Registry& registry, LoadedPlugin plugin) {
  for (const LoadedPlugin& earlier : registry.plugins) {
    if (earlier.name != plugin.name) continue;
    if (earlier.file.parent_path() != plugin.file.parent_path()) return;
    throw Error(SK_ERROR_PLUGIN, "{} beside it is also named '{}'",
                earlier.file.filename().string(), plugin.name);
  }
  registry.plugins.push_back(std::move(plugin));
}

}  // namespace

LoadedPlugin load_plugin(FileSystem& files, const Path& file) {
  static std::mutex mutex;  // an entry point stores the host's table
  const std::lock_guard lock(mutex);
  using Entry = const sk_plugin* (*)(const sk_host*);
  const sk_plugin* table =
      reinterpret_cast<Entry>(find_entry(files, file, kStrategyEntry))(&host_table());
  if (table == nullptr) throw Error(SK_ERROR_PLUGIN, "its entry point returned NULL");
  LoadedPlugin plugin{.file = file, .hooks = read_given(table)};
  const sk_plugin& hooks = plugin.hooks;
  check_abi_minor(hooks.abi_minor);
  if (hooks.name == nullptr || *hooks.name == '\0' || hooks.distributed_types == nullptr ||
      hooks.plan_save == nullptr || hooks.plan_load == nullptr) {
    throw Error(SK_ERROR_PLUGIN, "its table lacks name, distributed_types, plan_save or plan_load");
  }
  plugin.name = fold_name(hooks.name);
  if (plugin.name == kAutoStrategy) throw Error(SK_ERROR_PLUGIN, "the name 'auto' is reserved");
  if (hooks.summary != nullptr) plugin.summary = hooks.summary;
  for (const char* const* type = hooks.distributed_types; *type != nullptr; ++type) {
    plugin.distributed_types.emplace_back(*type);
  }
  return plugin;
}

bool LoadedPlugin::serves(const std::string& distributed_type) const {
  if (hooks.lay_out != nullptr && distributed_type == own_distributed_type(name)) return true;
  return std::count(distributed_types.begin(), distributed_types.end(), distributed_type) > 0;
}

Registry Registry::scan(FileSystem& files, std::vector<Path> directories) {
  Registry registry;
  registry.searched = plugin_directories(std::move(directories));
  for (const Path& directory : registry.searched) {
    for (const Path& file : libraries_in(files, directory)) {
      if (has_entry(files, file, kStoreEntry) && !has_entry(files, file, kStrategyEntry)) continue;
      try {
        add(registry, load_plugin(files, file));
      } catch (const std::exception& error) {
        registry.problems.push_back(
            fmt::format("{} is not a usable plugin: {}", file.string(), error.what()));
      }
    }
  }
  return registry;
}

std::string Registry::describe_search(FileSystem& files) const {
  Names found;
  for (const LoadedPlugin& plugin : plugins) found.push_back(plugin.name);
  Names places;
  for (const Path& directory : searched) {
    places.push_back(directory.string() + (files.status(directory) ? "" : " (does not exist)"));
  }
  return fmt::format("Found: {}. Looked in: {}.", list_names(found, found.size()),
                     list_names(places, places.size()));
}

}  // namespace shardkeep
