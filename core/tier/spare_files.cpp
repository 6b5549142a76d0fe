#include "tier/spare_files.h"

#include <algorithm>

#include "base/error.h"
#include "format/names.h"

namespace shardkeep {

SpareFiles::SpareFiles(const Path& folder, int rank)
    : ForwardingFiles(posix_file_system()),
      folder_(folder / fmt::format("{}spare-{}", kScratchPrefix, rank)),
      rank_(rank) {}

SpareFiles::~SpareFiles() {
  std::error_code left_for_the_next_job;
  std::filesystem::remove_all(folder_, left_for_the_next_job);
}

bool SpareFiles::take_from(const Path& directory) {
  create_directory(folder_);
  for (const std::string& name : list(directory)) {
    const std::string part = part_in(name, rank_);
    if (part.empty()) continue;
    remove(folder_ / part);  // a rename onto another name of the same file would do nothing
    rename(directory / name, folder_ / part);
  }
  return std::ranges::any_of(list(directory), is_data_file_name);
}

std::unique_ptr<OutputFile> SpareFiles::create(const Path& path) {
  const Path spare = folder_ / part_in(path.filename().string(), rank_);
  std::error_code absent;
  // One with a further name has not changed, and belongs to a later copy too.
  if (std::filesystem::hard_link_count(spare, absent) != 1) return inner().create(path);
  rename(spare, path);
  return write_over(path);
}

}  // namespace shardkeep
