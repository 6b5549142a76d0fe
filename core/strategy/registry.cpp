#include "strategy/registry.h"

#include <elf.h>

#include <algorithm>
#include <boost/dll/shared_library.hpp>
#include <cstring>
#include <mutex>

#include "base/error.h"
#include "base/given.h"
#include "config/config.h"
#include "strategy/strategy.h"
#include "system/installation.h"

namespace shardkeep {
namespace {

constexpr int kHighestMajorProbed = 99;

std::string entry_symbol(int major) { return fmt::format("shardkeep_plugin_v{}", major); }

// The dynamic loader maps a half-copied library without complaint and dies of SIGBUS on it.
void check_whole_library(FileSystem& files, const Path& file) {
  const auto input = files.open(file);
  Elf64_Ehdr header{};
  if (input->size() >= sizeof header) input->read(0, &header, sizeof header);
  if (std::memcmp(header.e_ident, ELFMAG, SELFMAG) != 0) {
    throw Error(SK_ERROR_PLUGIN, "it is not a shared library");
  }
  if (header.e_ident[EI_CLASS] == ELFCLASS64 &&
      header.e_shoff + std::uint64_t{header.e_shnum} * header.e_shentsize > input->size()) {
    throw Error(SK_ERROR_PLUGIN, "the file is cut short");
  }
}

const sk_plugin* enter(const Path& file) {
  namespace dll = boost::dll;
  // Never freed, since its destructor would unload code that is still in use. Binding now turns a
  // missing symbol into an error here, not a crash in a save.
  static auto* const kept = new std::vector<dll::shared_library>;
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  const dll::shared_library library(file, dll::load_mode::rtld_now | dll::load_mode::rtld_local);
  if (std::find(kept->begin(), kept->end(), library) == kept->end()) kept->push_back(library);

  if (library.has(entry_symbol(SK_ABI_MAJOR))) {
    return library.get<const sk_plugin*(const sk_host*)>(entry_symbol(SK_ABI_MAJOR))(&host_table());
  }
  for (int major = 0; major <= kHighestMajorProbed; ++major) {
    if (!library.has(entry_symbol(major))) continue;
    throw Error(SK_ERROR_PLUGIN,
                "it was built for ABI major {}, and this Shardkeep has ABI major {}; rebuild it "
                "against this version's SDK",
                major, SK_ABI_MAJOR);
  }
  throw Error(SK_ERROR_PLUGIN, "it does not export {}", entry_symbol(SK_ABI_MAJOR));
}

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
  check_whole_library(files, file);
  const sk_plugin* table = enter(file);
  if (table == nullptr) throw Error(SK_ERROR_PLUGIN, "its entry point returned NULL");
  LoadedPlugin plugin{.file = file, .hooks = read_given(table)};
  const sk_plugin& hooks = plugin.hooks;
  // It may count on what this core does not lend.
  if (hooks.abi_minor > SK_ABI_MINOR) {
    throw Error(SK_ERROR_PLUGIN,
                "it was built for ABI {0}.{1}, and this Shardkeep has ABI {0}.{2}; upgrade "
                "Shardkeep, or rebuild it against this version's SDK",
                SK_ABI_MAJOR, hooks.abi_minor, SK_ABI_MINOR);
  }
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
  directories.push_back(installed_tree() / SHARDKEEP_PLUGIN_DIR);
  for (const Path& directory : directories) {
    if (std::count(registry.searched.begin(), registry.searched.end(), directory) > 0) continue;
    registry.searched.push_back(directory);
    for (const std::string& name : files.list(directory)) {
      // Hidden files are what editors and macOS leave beside the real ones.
      if (!name.ends_with(".so") || name.starts_with('.')) continue;
      try {
        add(registry, load_plugin(files, directory / name));
      } catch (const std::exception& error) {
        registry.problems.push_back(fmt::format("{} is not a usable plugin: {}",
                                                (directory / name).string(), error.what()));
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
