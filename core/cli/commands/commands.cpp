#include "cli/commands/commands.h"

#include "io/url.h"

namespace shardkeep {

Config read_config(const Invocation& invocation) {
  return invocation.config ? read_config_file(posix_file_system(), *invocation.config)
                           : read_default_config(posix_file_system());
}

Path chosen_path(const Invocation& invocation) {
  return invocation.path ? given_path(*invocation.path) : read_config(invocation).checkpoint_dir;
}

Path given_path(const Path& path) {
  Path resolved = absolute_path(path);
  if (is_url(resolved)) return resolved;
  const std::optional<FileStatus> status = posix_file_system().status(resolved);
  if (!status || status->is_directory) return resolved;
  return absolute_path(std::filesystem::absolute(path).parent_path()) / path.filename();
}

}  // namespace shardkeep
