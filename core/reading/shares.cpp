#include "reading/shares.h"

#include <algorithm>
#include <numeric>

namespace shardkeep {
namespace {

// Hashing so much more takes about as long as another rank would to open a file.
constexpr std::uint64_t kSlackBytes = 16 << 20;

// The first, and the one after the last.
std::pair<std::int64_t, std::int64_t> find_likely_readers(const FileRecord& file,
                                                          std::int64_t writers,
                                                          std::int64_t shares) {
  if (file.rank && *file.rank < shares) return {*file.rank, *file.rank + 1};
  const auto writer = split_data_file_name(file.name);
  if (!writer || writer->first >= writers) return {0, shares};
  const std::int64_t first = writer->first * shares / writers;
  return {first, std::max(first + 1, (writer->first + 1) * shares / writers)};
}

}  // namespace

std::vector<int> deal_files(const std::vector<FileRecord>& files, int writers, int shares) {
  std::uint64_t total = 0;
  for (const FileRecord& file : files) total += file.bytes;
  const std::uint64_t most = total / shares + total / shares / 4 + kSlackBytes;
  std::vector<std::size_t> largest_first(files.size());
  std::iota(largest_first.begin(), largest_first.end(), 0);
  std::ranges::stable_sort(largest_first, std::greater(),
                           [&](std::size_t at) { return files[at].bytes; });

  std::vector<int> dealt(files.size());
  std::vector<std::uint64_t> loads(shares);
  for (const std::size_t at : largest_first) {
    const auto [first, end] = find_likely_readers(files[at], writers, shares);
    auto share = std::min_element(loads.begin() + first, loads.begin() + end);
    if (*share > 0 && *share + files[at].bytes > most && !files[at].rank)
      share = std::ranges::min_element(loads);
    *share += files[at].bytes;
    dealt[at] = static_cast<int>(share - loads.begin());
  }
  return dealt;
}

}  // namespace shardkeep
