// A job saves and prunes just before the reader's Nth file operation, for every N.
#include <sys/stat.h>

#include <fstream>

#include "io/forwarding.h"
#include "reading/read.h"
#include "support/sample_checkpoint.h"
#include "support/support.h"

namespace shardkeep {
namespace {

// As over NFS, an open file may be lost with its last name.
class SharedDisk final : public ForwardingFiles {
 public:
  explicit SharedDisk(bool is_nfs) : ForwardingFiles(posix_file_system()), is_nfs_(is_nfs) {}

  std::function<void()> before_operation = [] {};
  bool is_read_only = false;

  std::optional<FileStatus> status(const Path& path) override {
    before_operation();
    return inner().status(path);
  }
  std::vector<std::string> list(const Path& path) override {
    before_operation();
    return inner().list(path);
  }
  std::unique_ptr<InputFile> open(const Path& path) override {
    before_operation();
    return std::make_unique<Input>(*this, inner().open(path), path);
  }

 private:
  class Input final : public ForwardingInput {
   public:
    Input(SharedDisk& disk, std::unique_ptr<InputFile> real, const Path& path)
        : ForwardingInput(std::move(real)),
          disk_(disk),
          twin_(std::fopen(path.c_str(), "r"), std::fclose) {}

    bool outlasts_removal() const override { return !disk_.is_nfs_; }
    bool link(const Path& name) override {
      return !disk_.is_read_only && ForwardingInput::link(name);
    }
    void read(std::uint64_t offset, void* data, std::size_t bytes) override {
      disk_.before_operation();
      struct stat info {};
      ::fstat(::fileno(twin_.get()), &info);
      if (disk_.is_nfs_ && info.st_nlink == 0) throw Error(SK_ERROR_IO, "Stale file handle");
      ForwardingInput::read(offset, data, bytes);
    }
    void scan(std::uint64_t offset, std::uint64_t bytes, const Visit& visit) override {
      InputFile::scan(offset, bytes, visit);  // NOLINT(bugprone-parent-virtual-call)
    }

   private:
    SharedDisk& disk_;
    const std::unique_ptr<FILE, int (*)(FILE*)> twin_;
  };

  const bool is_nfs_;
};

class BesideAJob : public InDirectory {
 public:
  using InDirectory::files, InDirectory::root;

  void save(bool over_one_name) {
    ++step;
    save_sample(files, {.target = root / fmt::format("checkpoint-{}", over_one_name ? 0 : step),
                        .step = step,
                        .hook_files = {{"unet/step", std::to_string(step)}},
                        .retention = {.newest = 1}});
  }

  std::unique_ptr<Checkpoint> hold_newest(FileSystem& disk) const {
    const Listing newest = Catalog(disk).resolve(root).front();
    if (newest.problem) throw Error(*newest.problem);
    PosixStore store(disk);
    return Checkpoint::hold(store, newest.path);
  }

  std::int64_t step = 0;
};

TEST_F(BesideAJob, AReaderGetsOneWholeCheckpointWheneverTheJobCommits) {
  for (const bool is_nfs : {false, true}) {
    for (const bool over_one_name : {false, true}) {
      save(over_one_name);
      for (int when = 0, operations = 1; when < operations; ++when) {
        SharedDisk disk(is_nfs);
        operations = 0;
        disk.before_operation = [&] {
          if (operations++ == when) save(over_one_name);
        };
        std::int64_t found = 0;
        retry_if_taken_away([&] { found = step_of_whole_sample(*hold_newest(disk)); });
        ASSERT_GE(found, step - 1) << when;
      }
    }
  }
}

TEST_F(BesideAJob, WhatIsHeldIsReadToItsEndAndLeavesNothingBehind) {
  for (const bool is_nfs : {false, true}) {
    save(false);
    SharedDisk disk(is_nfs);
    auto held = hold_newest(disk);
    save(false);
    EXPECT_EQ(step_of_whole_sample(*held), step - 1);
    held.reset();
    EXPECT_EQ(files.list(root).size(), 1);
  }
}

TEST_F(BesideAJob, OnlyAReaderThatCannotLinkOverNfsMayLoseItsFiles) {
  save(false);
  for (const bool is_nfs : {false, true}) {
    for (const bool is_read_only : {false, true}) {
      SharedDisk disk(is_nfs);
      disk.is_read_only = is_read_only;
      EXPECT_EQ(hold_newest(disk)->may_be_lost(), is_nfs && is_read_only);
    }
  }
}

TEST_F(BesideAJob, AFileThatIsReplacedIsNotReadAndOneThatIsWrittenToIsNoticed) {
  save(false);
  const auto held = hold_newest(files);
  const auto file = [&](int number) { return held->path() / held->manifest().files[number].name; };
  files.remove(file(0));
  write_whole_file(files, file(0), "another");
  EXPECT_EQ(step_of_whole_sample(*held), 1);
  std::ofstream(file(1), std::ios::app) << "more";
  EXPECT_THAT(message_of([&] { held->check_unchanged(); }), HasSubstr("changed while it was read"));
}

TEST_F(BesideAJob, AReceiverThatCannotBeginAgainIsNeverOfferedASecondCheckpoint) {
  save(false);
  Manifest manifest = read_manifest(files, root / "checkpoint-1");
  manifest.objects.push_back({"model", SK_KIND_MODEL, "ddp", "ddp"});
  files.remove(root / "checkpoint-1" / kManifestName);
  write_whole_file(files, root / "checkpoint-1" / kManifestName, encode_manifest(manifest));
  sk_receiver receiver{sizeof(sk_receiver), 0, this};
  receiver.prepare = [](void* context, const sk_contents*, sk_state*) -> sk_error* {
    auto& self = *static_cast<BesideAJob*>(context);
    const Path old = self.root / "checkpoint-1";
    std::filesystem::resize_file(old / read_manifest(self.files, old).files[0].name, 1);
    self.save(false);
    return nullptr;
  };
  PosixStore store(files);
  EXPECT_THAT(message_of([&] { read_checkpoint(store, root, std::nullopt, receiver); }),
              HasSubstr("changed while it was read; try again"));
  EXPECT_EQ(step, 2);
}

}  // namespace
}  // namespace shardkeep
