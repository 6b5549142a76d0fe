#include "reading/verified_input.h"

#include <cstring>

namespace shardkeep {
namespace {

constexpr std::uint64_t kRunBytes = 32 * kChunkBytes;

class VerifiedInput final : public InputFile {
 public:
  VerifiedInput(std::unique_ptr<InputFile> input, const FileRecord& file, const ChunkSums& sums)
      : input_(std::move(input)), file_(file), sums_(sums) {}

  std::uint64_t size() const override { return file_.bytes; }
  void read(std::uint64_t offset, void* data, std::size_t bytes) override {
    for (const std::uint64_t end = offset + bytes; offset < end;) {
      if (offset < start_ || offset >= start_ + run_.size()) take_run(offset, end);
      const std::uint64_t count = std::min(end, start_ + run_.size()) - offset;
      data = ::mempcpy(data, &run_.at(offset - start_), count);
      offset += count;
    }
  }
  bool link(const Path&) override { return false; }

 private:
  void take_run(std::uint64_t offset, std::uint64_t end) {
    std::vector<std::byte> run = std::exchange(run_, {});
    start_ = offset / kChunkBytes * kChunkBytes;
    end = (end + kChunkBytes - 1) / kChunkBytes * kChunkBytes;
    run.resize(std::min({end, start_ + kRunBytes, size()}) - start_);
    input_->read(start_, run.data(), run.size());
    check_chunks(file_, sums_, start_, run);
    run_ = std::move(run);
  }

  const std::unique_ptr<InputFile> input_;
  const FileRecord& file_;
  const ChunkSums& sums_;
  std::uint64_t start_ = 0;
  std::vector<std::byte> run_;  // from there, and verified
};

}  // namespace

std::unique_ptr<InputFile> verify_reads(std::unique_ptr<InputFile> input, const FileRecord& file,
                                        const ChunkSums& sums) {
  return std::make_unique<VerifiedInput>(std::move(input), file, sums);
}

}  // namespace shardkeep
