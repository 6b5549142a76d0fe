#include "snapshot/early_copy.h"

namespace shardkeep {
namespace {

constexpr std::uint64_t kLeastEarlyBytes = 64 << 10;

}  // namespace

CopyPattern::CopyPattern(const std::vector<DataFile>& files) {
  for (const DataFile& file : files) {
    if (!file.runs.empty() || !file.known_checksum.empty()) continue;
    std::uint64_t offset = file.header.size();
    for (const View& view : file.views) {
      const auto bytes = static_cast<std::uint64_t>(view.bytes());
      if (bytes >= kLeastEarlyBytes && view.device == nullptr && view.is_packed()) {
        runs_[view.data] = {file.part, offset, bytes};
        bytes_of_files_[file.part] = file.bytes;
      }
      offset += bytes;
    }
  }
}

EarlyCopy::EarlyCopy(CopyPattern pattern, Pool& pool) {
  // So that the writer has one for any other file.
  const Pool::Block spare = pattern.runs_.empty() ? nullptr : pool.take({});
  std::map<std::string, std::vector<Pool::Block>> blocks;
  for (const auto& [part, bytes] : pattern.bytes_of_files_) {
    for (std::uint64_t at = 0; at < bytes; at += kBlockBytes) {
      if (!blocks[part].emplace_back(pool.take({}))) return;
    }
  }
  pattern_ = std::move(pattern);
  blocks_ = std::move(blocks);
}

void EarlyCopy::offer(std::span<const std::byte> memory) {
  const std::byte* const end = memory.data() + memory.size();
  for (auto next = pattern_.runs_.lower_bound(end); next != pattern_.runs_.begin();) {
    auto& [start, run] = *--next;
    if (start + run.done < memory.data()) return;
    while (run.done < run.bytes && start + run.done < end) {
      const std::uint64_t at = run.offset + run.done;
      const std::uint64_t count = std::min({run.bytes - run.done, kBlockBytes - at % kBlockBytes,
                                            static_cast<std::uint64_t>(end - start) - run.done});
      copy_past_cache(blocks_.at(run.part)[at / kBlockBytes].get() + at % kBlockBytes,
                      start + run.done, count);
      run.done += count;
    }
  }
}

void EarlyCopy::keep_for(const std::vector<DataFile>& files) {
  std::erase_if(blocks_, [&](const auto& of_file) {
    return std::ranges::none_of(files, [&](const DataFile& file) {
      return file.part == of_file.first && file.bytes == pattern_.bytes_of_files_.at(file.part) &&
             file.known_checksum.empty();
    });
  });
}

Pool::Block EarlyCopy::take_block(const std::string& part, std::uint64_t offset) {
  const auto blocks = blocks_.find(part);
  return blocks != blocks_.end() ? std::move(blocks->second.at(offset / kBlockBytes)) : nullptr;
}

bool EarlyCopy::has(const std::string& part, std::uint64_t offset,
                    std::span<const std::byte> memory) const {
  auto next = pattern_.runs_.upper_bound(memory.data());
  if (next == pattern_.runs_.begin()) return false;
  const auto& [start, run] = *--next;
  const auto skipped = static_cast<std::uint64_t>(memory.data() - start);
  return run.part == part && run.offset + skipped == offset &&
         skipped + memory.size() <= run.done && blocks_.contains(part);
}

}  // namespace shardkeep
