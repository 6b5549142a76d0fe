// Files that are large enough for direct writes and mapped reads.
#include <cstring>
#include <numeric>

#include "snapshot/linking_output.h"
#include "support/support.h"
#include "system/memory.h"

namespace shardkeep {
namespace {

class LargeFiles : public InDirectory {
 protected:
  static constexpr std::size_t kBytes = 10 * kBlockBytes;

  LargeFiles() {
    auto* words = reinterpret_cast<std::uint64_t*>(data);
    std::iota(words, words + kBytes / sizeof *words, 1);
  }
  ~LargeFiles() override { unmap_blocks(data, kBytes); }

  // In whole blocks, then a part of one, then whole ones out of line with the disk's.
  void write(const char* name, const std::optional<Path>& earlier = std::nullopt) {
    LinkingOutput output(files, root / name, kBytes, earlier);
    std::size_t done = 0;
    for (const std::size_t end : {8 * kBlockBytes, 8 * kBlockBytes + 5, kBytes}) {
      while (done < end) {
        const std::size_t bytes = std::min(kBlockBytes, end - done);
        output.append(data + done, bytes);
        done += bytes;
      }
    }
    output.finish();
  }

  bool scan_matches(InputFile& input, std::size_t offset, std::size_t bytes) const {
    std::size_t matched = 0;
    input.scan(offset, bytes, [&](std::span<const std::byte> run) {
      if (std::memcmp(run.data(), data + offset + matched, run.size()) == 0) matched += run.size();
    });
    return matched == bytes;
  }

  std::byte* const data = map_blocks(kBytes);
};

TEST_F(LargeFiles, AnyRangeIsScannedAsItWasWritten) {
  write("file");
  const auto input = files.open(root / "file");
  for (const std::size_t offset : {0, 1, 4096, 70001}) {
    for (const std::size_t bytes : {std::size_t{9}, kBlockBytes + 3, kBytes - offset}) {
      EXPECT_TRUE(scan_matches(*input, offset, bytes)) << bytes << " from " << offset;
    }
  }
}

TEST_F(LargeFiles, OneThatIsCutWhileOpenIsAnErrorAndNoSignal) {
  write("file");
  const auto input = files.open(root / "file");
  std::filesystem::resize_file(root / "file", kBlockBytes);
  EXPECT_THAT([&] { scan_matches(*input, 0, kBytes); },
              testing::ThrowsMessage<Error>(testing::HasSubstr("ended early")));
}

TEST_F(LargeFiles, OneThatDiffersInItsLastByteIsWrittenWhole) {
  write("earlier");
  data[kBytes - 1] = std::byte{7};
  write("later", root / "earlier");
  EXPECT_TRUE(scan_matches(*files.open(root / "later"), 0, kBytes));
  EXPECT_FALSE(scan_matches(*files.open(root / "earlier"), 0, kBytes));
}

}  // namespace
}  // namespace shardkeep
