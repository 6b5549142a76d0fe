#include "failing_file_system.h"
#include "store/attachments.h"
#include "store/checkpoint.h"
#include "store/commit.h"
#include "store/linking_output.h"
#include "store/retention.h"
#include "store/writer.h"
#include "support.h"

namespace shardkeep {
namespace {

class Store : public InDirectory {
 protected:
  // Saves one tensor that counts up from `step`, in two files, as rank 0 of a job would.
  static void save(FileSystem& through, const Path& target, std::int64_t step,
                   bool attaches = false) {
    std::vector<std::int64_t> numbers = counting(step, 6);
    const View whole = view_of(numbers, Box::whole({6}));
    Manifest manifest{.step = step};
    const TensorInfo info = make_tensor_info("model/w", "I64", {6}, SK_ERROR_CALL);
    manifest.index.tensors.push_back(info);
    Pool pool(kBlockBytes);
    Catalog catalog(through);
    {
      Staging staging(through, target);
      Writer writer(through, pool,
                    lay_out_shared({{info.name, info.dtype, whole.part({{0}, {2}})},
                                    {info.name, info.dtype, whole.part({{2}, {4}})}}),
                    0, {staging.path(), staging.id()}, std::nullopt);
      writer.copy([] {});
      manifest.files = writer.finish([] {});
      if (attaches) {
        create_directories(through, staging.draft() / "unet");
        write_whole_file(through, staging.draft() / "state", std::to_string(step));
        write_whole_file(through, staging.draft() / "unet" / "weights", std::to_string(step));
      }
      commit(through, catalog, staging, manifest);
      if (staging.is_merged()) remove_superseded_files(through, target, manifest);
    }
    prune(through, catalog, target, {.newest = 1});
  }

  // The step of a checkpoint that is whole and has that step's numbers.
  std::int64_t whole_step(const Path& path) {
    Checkpoint checkpoint(files, path);
    EXPECT_THAT(checkpoint.verify(), IsEmpty());
    checkpoint.open(std::nullopt, false);
    std::vector<std::int64_t> numbers(6);
    checkpoint.read(*checkpoint.find("model/w"), view_of(numbers, Box::whole({6})));
    EXPECT_EQ(numbers, counting(checkpoint.manifest().step, 6));
    return checkpoint.manifest().step;
  }

  // Returns whether the failure was reached.
  bool save_with_failure(const Path& run, const char* name, int failing, bool dies) {
    save(files, run / "checkpoint-1", 1);
    FailingFileSystem faulty(failing, dies);
    const bool reported =
        message_of([&] { save(faulty, run / name, 2); }).find("injected") == std::string::npos;

    const std::int64_t newest = whole_step(Catalog(files).resolve(run).front().path);
    EXPECT_TRUE(newest == 2 || (newest == 1 && !reported));
    for (const std::string& entry : files.list(run)) {
      if (entry.starts_with("checkpoint")) whole_step(run / entry);
    }
    save(files, run / name, 3);
    EXPECT_THAT(files.list(run), ElementsAre(name));
    EXPECT_EQ(files.list(run / name).size(), 3);
    return faulty.has_failed();
  }
};

TEST_F(Store, WhicheverOperationFailsTheOldOrTheNewCheckpointIsWhole) {
  for (const char* name : {"checkpoint-2", "checkpoint-1"}) {
    for (const bool dies : {false, true}) {
      int failing = 0;
      while (save_with_failure(root / fmt::format("{}-{}-{}", name, dies, failing), name, failing,
                               dies)) {
        ASSERT_FALSE(HasFailure()) << name << ", dies " << dies << ", operation " << failing;
        ++failing;
      }
      EXPECT_GT(failing, 15);
    }
  }
}

TEST_F(Store, WhicheverOperationFailsAHooksFilesAreThoseOfTheCheckpointThatLoads) {
  for (const char* name : {"checkpoint-2", "checkpoint-1"}) {
    for (const bool dies : {false, true}) {
      for (int failing = 0, reached = 1; reached != 0; ++failing) {
        const Path run = root / fmt::format("{}-{}-{}", name, dies, failing);
        save(files, run / "checkpoint-1", 1, true);
        FailingFileSystem faulty(failing, dies);
        message_of([&] { save(faulty, run / name, 2, true); });
        reached = static_cast<int>(faulty.has_failed());
        for (const Listing& listing : Catalog(files).list(run)) {
          complete_commit(files, listing);
          const std::string step = std::to_string(whole_step(listing.path));
          ASSERT_EQ(read_whole_file(files, listing.path / "state", 9), step) << run;
          ASSERT_EQ(read_whole_file(files, listing.path / "unet" / "weights", 9), step) << run;
        }
        save(files, run / name, 3, true);
        ASSERT_EQ(files.list(run / name).size(), 5) << run;
      }
    }
  }
}

TEST_F(Store, TheListOfAHooksFilesRemovesNothingOutsideItsCheckpoint) {
  create_directories(files, root / "out");
  write_whole_file(files, root / "outside", "");
  std::filesystem::create_directory_symlink(root, root / "out" / "link");
  remove_attachments(files, root / "out", {"../outside", "link/outside", root / "outside"});
  EXPECT_THAT(files.list(root), ElementsAre("out", "outside"));
}

TEST_F(Store, ASparedCheckpointCountsAsKeptButNeverTakesTheNewestsPlace) {
  Catalog catalog(files);
  for (const int number : {1, 2, 3, 4}) {
    save(files, root / "other", number);
    files.rename(root / "other", root / fmt::format("checkpoint-{}", number));
  }
  prune(files, catalog, root / "checkpoint-4", {.newest = 3, .spared = root / "checkpoint-1"});
  EXPECT_THAT(files.list(root), ElementsAre("checkpoint-1", "checkpoint-3", "checkpoint-4"));
  prune(files, catalog, root / "checkpoint-4", {.newest = 1, .spared = root / "checkpoint-1"});
  EXPECT_THAT(files.list(root), ElementsAre("checkpoint-1", "checkpoint-4"));
}

TEST_F(Store, AFirstSaveThatDiesInAnExistingDirectoryIsAbsentOrWhole) {
  for (int failing = 0; failing < 25; ++failing) {
    const Path run = root / std::to_string(failing);
    create_directories(files, run / "checkpoint-1");
    FailingFileSystem faulty(failing, true);
    message_of([&] { save(faulty, run / "checkpoint-1", 1); });
    for (const Listing& listing : Catalog(files).list(run)) EXPECT_EQ(whole_step(listing.path), 1);
  }
}

TEST_F(Store, TwoJobsThatSaveToOneDirectoryLeaveOneWholeCheckpoint) {
  for (int round = 0; round < 30; ++round) {
    std::thread other([&] { save(files, root / "out", 1); });
    save(files, root / "out", 2);
    other.join();
    whole_step(root / "out");
    ASSERT_EQ(files.list(root / "out").size(), 3);
  }
}

TEST_F(Store, ALiveJobsStagingIsNotCleared) {
  const Staging other(files, root / "other");
  save(files, root / "mine", 1);
  EXPECT_TRUE(files.status(other.path()));
}

TEST_F(Store, ADirectoryThatAppearsDuringASaveIsKept) {
  {
    Staging staging(files, root / "out");
    write_whole_file(files, staging.path() / "record", "new");
    create_directories(files, root / "out");
    write_whole_file(files, root / "out/tokenizer.json", "theirs");
    staging.publish({}, "record");
  }
  EXPECT_THAT(files.list(root / "out"), ElementsAre("record", "tokenizer.json"));
  EXPECT_THAT(files.list(root), ElementsAre("out"));
}

TEST_F(Store, PruningLeavesLinksAndWhatTheyPointTo) {
  save(files, root / "archive/old", 1);
  create_directories(files, root / "run");
  std::filesystem::create_directory_symlink(root / "archive/old", root / "run/checkpoint-1");
  save(files, root / "run/checkpoint-2", 2);
  EXPECT_EQ(whole_step(root / "run/checkpoint-1"), 1);
}

class Linking : public InDirectory {
 protected:
  // Writes `chunks` where an earlier file has "abcdef", and says whether the two are one file.
  bool is_linked(const Names& chunks, bool source_vanishes = false) {
    write_whole_file(files, root / "earlier", "abcdef");
    const std::uint64_t inode = files.status(root / "earlier").value_or(FileStatus()).inode;
    const std::string content = fmt::format("{}", fmt::join(chunks, ""));
    LinkingOutput output(files, root / "new", content.size(), root / "earlier");
    for (const std::string& chunk : chunks) {
      output.append(reinterpret_cast<const std::byte*>(chunk.data()), chunk.size());
    }
    if (source_vanishes) files.remove(root / "earlier");
    output.finish();
    EXPECT_EQ(read_whole_file(files, root / "new", 100), content);
    return files.status(root / "new").value_or(FileStatus()).inode == inode;
  }
};

TEST_F(Linking, EqualBytesAreLinked) { EXPECT_TRUE(is_linked({"abcd", "ef"})); }
TEST_F(Linking, ALateDifferenceIsWritten) { EXPECT_FALSE(is_linked({"ab", "cd", "eX"})); }
TEST_F(Linking, APrefixIsWritten) { EXPECT_FALSE(is_linked({"abcd"})); }
TEST_F(Linking, ASourceThatVanishesIsWritten) { EXPECT_FALSE(is_linked({"abcd", "ef"}, true)); }

TEST(Pool, StaysWithinItsLimitAndReusesBlocks) {
  constexpr std::chrono::milliseconds kAtOnce{0};
  Pool pool(2 * kBlockBytes);
  Pool::Block first = pool.take(kAtOnce);
  const Pool::Block second = pool.take(kAtOnce);
  ASSERT_TRUE(first && second);
  EXPECT_FALSE(pool.take(kAtOnce));
  const std::byte* address = first.get();
  first.reset();
  EXPECT_EQ(pool.take(kAtOnce).get(), address);
}

}  // namespace
}  // namespace shardkeep
