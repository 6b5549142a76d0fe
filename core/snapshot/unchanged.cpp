#include "snapshot/unchanged.h"

#include "state/digest.h"

namespace shardkeep {
namespace {

// The trainer may have freed the memory. The checksum then shows that.
bool append_from_memory(const View& view, DataOutput& output,
                        const std::function<void()>& on_progress) {
  if (view.device != nullptr || !view.is_packed()) return false;
  std::vector<std::byte> run;
  const auto bytes = static_cast<std::size_t>(view.bytes());
  for (std::size_t done = 0; done < bytes; done += run.size()) {
    run.resize(std::min(kBlockBytes, bytes - done));
    if (!copy_if_mapped(run.data(), view.data + done, run.size())) return false;
    output.append(run);
    on_progress();
  }
  return true;
}

}  // namespace

void find_unchanged(std::vector<DataFile>& files, const DataOutput& output, Pool& pool,
                    const std::function<void()>& attend) {
  const auto is_frozen = [](const DataFile& file) {
    return file.part.starts_with(kFrozenPart) && file.runs.empty();
  };
  std::uint64_t bytes = 0;
  for (const DataFile& file : files) bytes += file.bytes + kBlockBytes;
  if (std::ranges::none_of(files, is_frozen) || bytes <= pool.room()) return;
  for (DataFile& file : files) {
    const std::string known = is_frozen(file) ? output.recall_checksum(file.part, file.bytes) : "";
    if (known.empty()) continue;
    Checksum sum;
    sum.add(file.header);
    add_views(sum, file.views, attend);
    if (sum.text() == known) file.known_checksum = known;
  }
  // Or the files after them would wait in the pool while those are verified.
  std::stable_partition(files.begin(), files.end(),
                        [](const DataFile& file) { return file.known_checksum.empty(); });
}

void deliver_unchanged(const DataFile& file, DataOutput& output,
                       const std::function<void()>& on_progress) {
  if (output.reuse(file.part, file.bytes, file.known_checksum, on_progress)) return;
  output.begin(file.part, false, file.bytes, on_progress);
  output.append(std::as_bytes(std::span(file.header)));
  const auto append = [&](const View& view) {
    return append_from_memory(view, output, on_progress);
  };
  if (std::ranges::all_of(file.views, append) && output.end() == file.known_checksum) return;
  throw Error(
      SK_ERROR_IO,
      "the last checkpoint's file of frozen weights, {}, is damaged, and they are no longer "
      "in memory as they were. Save again, which writes them anew, and check the disk",
      output.earlier_path(file.part).string());
}

}  // namespace shardkeep
