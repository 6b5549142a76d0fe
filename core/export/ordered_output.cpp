#include "export/ordered_output.h"

#include <fcntl.h>
#include <unistd.h>

#include <vector>

#include "base/text.h"
#include "system/memory.h"

namespace shardkeep {

void OrderedOutput::write(std::uint64_t offset, const void* data, std::size_t bytes) {
  if (bytes == 0) return;
  if (offset != written_) return hold(offset, data, bytes);
  inner_.write(written_, data, bytes);
  written_ += bytes;
  while (!early_.empty() && early_.begin()->first == written_) pass_on_first();
}

void OrderedOutput::hold(std::uint64_t offset, const void* data, std::size_t bytes) {
  const Path directory = std::filesystem::temp_directory_path();
  if (!spill_) {
    const Path path = directory / fmt::format("{}{}", kScratchPrefix, random_token(kIdDigits));
    spill_.emplace(path, O_RDWR | O_CREAT | O_EXCL);
    ::unlink(path.c_str());
  }
  for (std::size_t done = 0; done < bytes;) {
    const auto put = ::pwrite(spill_->number(), static_cast<const char*>(data) + done, bytes - done,
                              static_cast<off_t>(spilled_ + done));
    if (put < 0) fail_to("write in", directory);
    done += put;
  }
  note_early(offset, bytes);
  spilled_ += bytes;
}

void OrderedOutput::note_early(std::uint64_t offset, std::size_t bytes) {
  if (const auto last = early_.find(last_early_); last != early_.end() && offset > last_early_) {
    Runs& runs = last->second;
    if (runs.count == 1) runs.stride = offset - last_early_;
    if (runs.bytes == bytes && offset == last_early_ + runs.count * runs.stride) {
      ++runs.count;
      return;
    }
  }
  early_[last_early_ = offset] = {spilled_, bytes};
}

void OrderedOutput::pass_on_first() {
  const int file = spill_.value().number();
  auto first = early_.extract(early_.begin());
  Runs& runs = first.mapped();
  std::vector<std::byte> block(std::min<std::uint64_t>(kBlockBytes, runs.bytes));
  for (std::uint64_t done = 0; done < runs.bytes;) {
    const auto at = static_cast<off_t>(runs.spilled_at + runs.passed_on * runs.bytes + done);
    const auto got = ::pread(file, block.data(), std::min(block.size(), runs.bytes - done), at);
    if (got <= 0) fail_to("read in", std::filesystem::temp_directory_path());
    inner_.write(written_, block.data(), got);
    written_ += got;
    done += got;
  }
  if (++runs.passed_on < runs.count) {
    first.key() += runs.stride;
    early_.insert(std::move(first));
  } else {
    ::fallocate(file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
                static_cast<off_t>(runs.spilled_at), static_cast<off_t>(runs.count * runs.bytes));
  }
}

void OrderedOutput::finish() {
  if (!early_.empty()) throw Error(SK_ERROR_INTERNAL, "an export has a gap at byte {}", written_);
  spill_.reset();
}

}  // namespace shardkeep
