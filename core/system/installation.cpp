#include "system/installation.h"

#include <dlfcn.h>
#include <link.h>

namespace shardkeep {

std::filesystem::path installed_tree() {
  Dl_info symbol{};
  link_map* home = nullptr;
  ::dladdr1(reinterpret_cast<void*>(&installed_tree), &symbol, reinterpret_cast<void**>(&home),
            RTLD_DL_LINKMAP);
  // The loader has no name for the program itself, and argv[0] may be anything.
  const bool in_library = home != nullptr && *home->l_name != '\0';
  const auto binary = std::filesystem::weakly_canonical(
      std::filesystem::absolute(in_library ? home->l_name : "/proc/self/exe"));
  return binary.parent_path().parent_path();
}

}  // namespace shardkeep
