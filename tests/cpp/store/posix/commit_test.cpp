#include <sys/stat.h>

#include <cmath>

#include "snapshot/linking_output.h"
#include "store/posix/attachments.h"
#include "support/sample_checkpoint.h"
#include "support/support.h"

namespace shardkeep {
namespace {

class PosixCommit : public InDirectory {
 protected:
  Manifest save(const SavePlan& plan) { return save_sample(files, plan); }
  std::int64_t whole_step(const Path& path) { return step_of_whole_sample(files, path); }
};

TEST_F(PosixCommit, MetricsAreInheritedOnlyFromTheSameStep) {
  const auto listed = [&] { return Catalog(files).resolve(root / "out").front().metrics; };
  save({.target = root / "out", .step = 1, .metrics = {{"loss", 0.5}, {"score", 1}}});
  save({.target = root / "out", .step = 1, .metrics = {{"score", 2}}});
  EXPECT_EQ(listed(), (Metrics{{"loss", 0.5}, {"score", 2}}));
  save({.target = root / "out", .step = 2});
  EXPECT_THAT(listed(), IsEmpty());
}

TEST_F(PosixCommit, WhatAManifestCannotHoldIsNotCommitted) {
  const auto refusal = [&](SavePlan plan) {
    plan.target = root / "out";
    return message_of([&] { save(plan); });
  };
  EXPECT_THAT(refusal({.metrics = {{"loss", NAN}}}), HasSubstr("the metric 'loss' is nan"));
  EXPECT_THAT(refusal({.hook_files = {{"caf\xe9", ""}}}), HasSubstr("not UTF-8"));
  EXPECT_THAT(refusal({.hook_files = {{kManifestName, ""}}}), HasSubstr("needs for itself"));
  EXPECT_THAT(files.list(root), IsEmpty());
}

TEST_F(PosixCommit, AHooksLinksPipesAndEmptyDirectoriesAreRecordedButNotRead) {
  const auto hook = [&](const Path& draft) {
    std::filesystem::create_symlink("/nowhere", draft / "dangling");
    std::filesystem::create_directory(draft / "empty");
    std::filesystem::create_directory_symlink(root, draft / "link");
    ASSERT_EQ(::mkfifo((draft / "pipe").c_str(), S_IRWXU), 0);
  };
  const Manifest manifest =
      save({.target = root / "checkpoint-1", .hook_files = {{"void", ""}}, .hook = hook});
  EXPECT_THAT(paths_of(manifest.attached),
              ElementsAre("dangling", "empty", "link", "pipe", "void"));
  for (const Attachment& file : manifest.attached)
    EXPECT_EQ(file.is_regular(), file.path == "void");
  whole_step(root / "checkpoint-1");
  save({.target = root / "checkpoint-2", .retention = {.newest = 1}});
  EXPECT_THAT(files.list(root), ElementsAre("checkpoint-2"));
}

TEST_F(PosixCommit, TwoJobsThatSaveToOneDirectoryLeaveOneWholeCheckpoint) {
  const auto save_step = [&](std::int64_t step) {
    save({.target = root / "out", .step = step, .hook_files = {{std::to_string(step), "mine"}}});
  };
  for (int round = 0; round < trials(30); ++round) {
    if (round % 2 == 0) files.remove(root / "out");
    std::thread other(save_step, 1);
    save_step(2);
    other.join();
    ASSERT_TRUE(files.status(root / "out" / std::to_string(whole_step(root / "out"))));
    ASSERT_EQ(files.list(root / "out").size(), kSampleFiles + 1);
  }
}

TEST_F(PosixCommit, ALockThatIsNeverGivenBackIsNamed) {
  const CommitLock held(files, root);
  EXPECT_THAT(message_of([&] { CommitLock(files, root, std::chrono::seconds(0)); }),
              HasSubstr("another job has held " + (root / kCommitLockName).string()));
  EXPECT_TRUE(files.status(root / kCommitLockName));
}

TEST_F(PosixCommit, ALiveJobsStagingIsNotCleared) {
  const Staging other(files, root / "other");
  save({.target = root / "mine"});
  EXPECT_TRUE(files.status(other.path()));
}

TEST_F(PosixCommit, ADirectoryThatAppearsDuringASaveIsKept) {
  {
    Staging staging(files, root / "out");
    write_whole_file(files, staging.path() / "record", "new");
    create_directories(files, root / "out");
    write_whole_file(files, root / "out/tokenizer.json", "theirs");
    ASSERT_FALSE(staging.publish_as_new("record"));
    staging.lock_target();
    staging.publish_into_target({}, "record");
  }
  EXPECT_THAT(files.list(root / "out"), ElementsAre("record", "tokenizer.json"));
  EXPECT_THAT(files.list(root), ElementsAre("out"));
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

TEST_F(Linking, ASymbolicLinkIsNoSource) {
  write_whole_file(files, root / "blob", "ab");
  std::filesystem::create_symlink(root / "blob", root / "earlier");
  LinkingOutput output(files, root / "new", 2, root / "earlier");
  output.append(reinterpret_cast<const std::byte*>("ab"), 2);
  output.finish();
  files.remove(root / "blob");
  EXPECT_EQ(read_whole_file(files, root / "new", 100), "ab");
}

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
