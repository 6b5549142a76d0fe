// A second save of a frozen tensor that exceeds the pool.
#include "snapshot/unchanged.h"

#include <sys/mman.h>

#include <fstream>

#include "format/file_check.h"
#include "io/forwarding.h"
#include "snapshot/writer.h"
#include "support/support.h"

namespace shardkeep {
namespace {

class FrozenBase : public InDirectory {
 protected:
  struct Disk final : ForwardingFiles {
    struct Input final : ForwardingInput {
      Input(Disk& disk, std::unique_ptr<InputFile> inner)
          : ForwardingInput(std::move(inner)), disk(disk) {}
      void scan(std::uint64_t offset, std::uint64_t bytes, const Visit& visit) override {
        disk.bytes_read += bytes;
        ForwardingInput::scan(offset, bytes, visit);
      }
      bool link(const Path& name) override { return disk.has_links && ForwardingInput::link(name); }
      Disk& disk;
    };

    Disk() : ForwardingFiles(posix_file_system()) {}
    std::unique_ptr<InputFile> open(const Path& path) override {
      return std::make_unique<Input>(*this, inner().open(path));
    }

    std::atomic<std::uint64_t> bytes_read = 0;
    bool has_links = true;
  };

  FrozenBase() {
    std::fill_n(base.get(), kBytes, std::byte{7});
    first = save();
  }

  // Returns the frozen file, which it has found whole.
  Path save(const std::function<void()>& after_copy = [] {}) {
    const FileSet target{root, random_token(kIdDigits)};
    std::vector<DataFile> data =
        lay_out_shared({{"model/base", *find_dtype("U8"),
                         View::packed(base.get(), Box::whole({kBytes}), 1), true}});
    DataOutput output(disk, 0, target, earlier, &known);
    disk.bytes_read = 0;
    find_unchanged(data, output, pool, [] {});
    Writer writer(pool, std::move(data), std::move(output));
    writer.copy([] {});
    read_while_blocked = disk.bytes_read;
    after_copy();
    const FileRecord file = writer.finish([] {}).at(0);
    EXPECT_EQ(find_damage(files, root, {file.name, file.bytes, file.checksum}), std::nullopt);
    earlier = target;
    return root / file.name;
  }

  // As a disk would, which tells nobody.
  void rot() const {
    const auto time = std::filesystem::last_write_time(first);
    std::fstream(first).seekp(kBytes / 2).put('!');
    std::filesystem::last_write_time(first, time);
  }

  static constexpr std::int64_t kBytes = 4 * kBlockBytes;
  Blocks base = make_blocks(kBytes);
  Pool pool{2 * kBlockBytes};
  Disk disk;
  KnownFiles known;
  std::optional<FileSet> earlier;
  std::uint64_t read_while_blocked = 0;
  Path first;
};

TEST_F(FrozenBase, IsLinkedWithNoReadWhileTheTrainerWaits) {
  for (int time = 0; time < 2; ++time) {
    EXPECT_TRUE(std::filesystem::equivalent(save(), first));
    EXPECT_EQ(read_while_blocked, 0);
    EXPECT_GE(disk.bytes_read, kBytes);
  }
}

TEST_F(FrozenBase, IsCopiedFromTheEarlierFileWhereThereAreNoLinks) {
  disk.has_links = false;
  EXPECT_FALSE(std::filesystem::equivalent(save([&] { base.reset(); }), first));
  EXPECT_EQ(read_while_blocked, 0);
}

TEST_F(FrozenBase, IsWrittenAgainIfOneByteOfItHasChanged) {
  base[kBytes - 1] = std::byte{8};
  EXPECT_EQ(read_whole_file(files, save([&] { base.reset(); }), UINT32_MAX).back(), 8);
}

TEST_F(FrozenBase, IsCopiedAtOnceIfItsFileWasWrittenTo) {
  rot();
  std::filesystem::last_write_time(first, {});
  EXPECT_FALSE(std::filesystem::equivalent(save([&] { base.reset(); }), first));
}

TEST_F(FrozenBase, IsWrittenFromMemoryIfItsFileHasRotted) {
  rot();
  const Path second = save();
  EXPECT_FALSE(std::filesystem::equivalent(second, first));
  EXPECT_TRUE(std::filesystem::equivalent(save(), second));
}

TEST_F(FrozenBase, ThatHasRottedAndHasChangedSinceTheCallFailsOnlyThatSave) {
  rot();
  EXPECT_THAT(message_of([&] { save([&] { base[0] = std::byte{8}; }); }),
              HasSubstr("is damaged, and they are no longer"));
  base[0] = std::byte{7};
  EXPECT_FALSE(std::filesystem::equivalent(save([&] { base.reset(); }), first));
}

TEST_F(FrozenBase, ThatHasRottedAndIsOutOfReachSinceTheCallIsNoCrash) {
  rot();
  EXPECT_THAT(message_of([&] { save([&] { ::mprotect(base.get(), kBytes, PROT_NONE); }); }),
              HasSubstr("is damaged"));
}

}  // namespace
}  // namespace shardkeep
