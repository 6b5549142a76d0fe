// What every store must do. A new one is added at the end of this file.
#include "store/any/any_store.h"
#include "support/row_trainer.h"
#include "support/sample_checkpoint.h"

namespace shardkeep {
namespace {

struct StoreKind {
  std::string name;
  std::function<std::shared_ptr<Store>()> make;
  bool takes_urls = false;
  friend void PrintTo(const StoreKind& kind, std::ostream* out) { *out << kind.name; }
};

class EveryStore : public InDirectory, public ::testing::WithParamInterface<StoreKind> {
 protected:
  Manifest save(const SavePlan& plan) { return save_sample(*store, files, plan); }
  std::int64_t whole_step(const Path& path) { return step_of_whole_sample(stored, path); }
  std::vector<std::int64_t> listed_steps() {
    std::vector<std::int64_t> steps;
    for (const Listing& listing : Catalog(stored).list(root)) steps.push_back(listing.step);
    return steps;
  }

  // The template's buckets are folders in the working directory.
  EveryStore() { std::filesystem::current_path(InDirectory::root.parent_path()); }

  const Path root = GetParam().takes_urls
                        ? Path("flat://" + InDirectory::root.filename().string() + "/run")
                        : InDirectory::root;
  const std::shared_ptr<Store> store = GetParam().make();
  Files& stored = store->files();
  const Path first = root / "checkpoint-1";
  const Path second = root / "checkpoint-2";
};

TEST_P(EveryStore, ACheckpointIsAbsentUntilItsCommitAndWholeFromThen) {
  save({.target = first,
        .step = 1,
        .before_commit = [&](const FileSet&) { EXPECT_THAT(listed_steps(), IsEmpty()); },
        .on_commit = [&] { EXPECT_EQ(whole_step(first), 1); }});
  EXPECT_THAT(stored.list(root), ElementsAre("checkpoint-1"));
}

TEST_P(EveryStore, ASaveThatIsGivenUpLeavesNothing) {
  const auto give_up = [](const FileSet&) { throw Error(SK_ERROR_RANKS, "given up"); };
  EXPECT_EQ(message_of([&] { save({.target = first, .before_commit = give_up}); }), "given up");
  EXPECT_THAT(stored.list(root), IsEmpty());
}

TEST_P(EveryStore, ASaveOverAnotherReplacesItAtTheCommit) {
  save({.target = first, .step = 1, .hook_files = {{"old", "1"}}});
  save({.target = first, .step = 2, .before_commit = [&](const FileSet&) {
          EXPECT_EQ(whole_step(first), 1);
        }});
  EXPECT_EQ(whole_step(first), 2);
  EXPECT_EQ(stored.list(first).size(), kSampleFiles + (GetParam().takes_urls ? 1 : 0));
}

TEST_P(EveryStore, ARevokedSaveCannotCommit) {
  save({.target = first, .step = 1});
  const auto revoke = [&](const FileSet& staged) { store->revoke(staged); };
  EXPECT_THROW(save({.target = first, .step = 2, .before_commit = revoke}), Error);
  EXPECT_EQ(whole_step(first), 1);
}

TEST_P(EveryStore, ASaveThatLacksAFileCannotCommit) {
  const std::unique_ptr<Transaction> transaction = store->begin(first);
  Manifest manifest;
  manifest.files.push_back({.name = data_file_name(transaction->files().id, 0, "0"), .bytes = 8});
  Catalog catalog(stored);
  EXPECT_THROW(Lineage(stored).commit(*transaction, catalog, manifest), Error);
  EXPECT_FALSE(transaction->has_committed());
  EXPECT_THAT(listed_steps(), IsEmpty());
}

TEST_P(EveryStore, TheFilesOfHooksCommitWithItAndMayBeAddedTo) {
  save({.target = first, .hook_files = {{"adapter/config.json", "{}"}}});
  save({.target = first, .hook_files = {{"note", "late"}}, .adds = true});
  store->complete(Catalog(stored).resolve(first).front());
  whole_step(first);
  EXPECT_EQ(read_whole_file(stored, first / "adapter/config.json", 10), "{}");
  EXPECT_EQ(read_whole_file(stored, first / "note", 10), "late");
}

TEST_P(EveryStore, AReusedFileOutlivesTheCheckpointThatItCameFrom) {
  const Manifest earlier = save({.target = first, .step = 1});
  save({.target = second,
        .step = 2,
        .earlier = FileSet{first, earlier.id},
        .retention = {.newest = 1}});
  EXPECT_THAT(stored.list(root), ElementsAre("checkpoint-2"));
  EXPECT_EQ(whole_step(second), 2);
}

TEST_P(EveryStore, ARangeIsReadWholeOrNotAtAll) {
  save({.target = first, .hook_files = {{"letters", "abcdef"}}});
  const std::unique_ptr<InputFile> input = stored.open(first / "letters");
  std::string range(3, ' ');
  input->read(2, range.data(), range.size());
  EXPECT_EQ(range, "cde");
  EXPECT_THROW(input->read(4, range.data(), range.size()), Error);
}

TEST_P(EveryStore, TheListGoesByTheOrderOfCommits) {
  save({.target = second, .step = 2});
  save({.target = first, .step = 1});
  EXPECT_THAT(listed_steps(), ElementsAre(1, 2));
}

TEST_P(EveryStore, RemovingTakesOthersFilesOnlyIfItIsToldTo) {
  for (const bool takes : {false, true}) {
    const Path& path = takes ? second : first;
    save({.target = path});
    write_whole_file(stored, path / "theirs", "x");
    store->remove(Catalog(stored).resolve(path).front(), takes);
    EXPECT_EQ(stored.list(path), takes ? Names() : Names{"theirs"});
  }
  EXPECT_THAT(listed_steps(), IsEmpty());
}

TEST_P(EveryStore, ACheckpointCanBeMoved) {
  save({.target = first, .step = 1, .hook_files = {{"note", "x"}}});
  store->move(first, root / "aside");
  EXPECT_THAT(stored.list(root), ElementsAre("aside"));
  EXPECT_EQ(whole_step(root / "aside"), 1);
}

TEST_P(EveryStore, ClearingSparesCheckpointsAndLiveSaves) {
  save({.target = first, .step = 1});
  Catalog catalog(stored);
  const auto clear = [&](const FileSet&) { store->clear_leftovers(catalog, root, std::nullopt); };
  save({.target = second, .step = 2, .before_commit = clear});
  EXPECT_THAT(listed_steps(), ElementsAre(2, 1));
}

TEST_P(EveryStore, AJobSavesFromOneRankPrunesAndResumes) {
  const Config config{.checkpoint_dir = root, .retention = {.newest = 2}};
  ThreadGroup::run(3, [&](ThreadGroup& group, int rank) {
    RowTrainer trainer(group, rank, store, config, 4);
    for (int step = 1; step <= 3; ++step) {
      trainer.step();
      if (rank == 1) trainer.keeper.save({}).wait();
    }
    trainer.keeper.close(std::nullopt);
  });
  EXPECT_THAT(listed_steps(), ElementsAre(3, 2));
  ThreadGroup::run(3, [&](ThreadGroup& group, int rank) {
    RowTrainer trainer(group, rank, store, config, 4);
    trainer.load();
    EXPECT_EQ(trainer.row, trainer.expected(3));
    trainer.keeper.close(std::nullopt);
  });
}

TEST_P(EveryStore, OneFileIsAbsentUntilItsCommitAndReplacesAnotherThen) {
  const Path last = root / "last.ckpt";
  save({.target = last,
        .step = 1,
        .metrics = {{"loss", 2}},
        .before_commit = [&](const FileSet&) { EXPECT_FALSE(stored.status(last)); },
        .is_bundle = true});
  EXPECT_EQ(save({.target = last, .step = 1, .is_bundle = true}).metrics, (Metrics{{"loss", 2}}));
  save({.target = last,
        .step = 2,
        .before_commit = [&](const FileSet&) { EXPECT_EQ(whole_step(last), 1); },
        .is_bundle = true});
  EXPECT_EQ(step_of_whole_sample(*Checkpoint::hold(*store, last)), 2);
  EXPECT_FALSE(stored.status(last).value().is_directory);
  EXPECT_THAT(stored.list(root), ElementsAre("last.ckpt"));
  EXPECT_THAT(listed_steps(), ElementsAre(2));
}

TEST_P(EveryStore, OneFileThatIsRevokedOrHasFilesOfHooksCannotCommit) {
  const Path last = root / "last.ckpt";
  save({.target = last, .step = 1, .is_bundle = true});
  const auto revoke = [&](const FileSet& staged) { PosixStore().revoke(staged); };
  EXPECT_THROW(save({.target = last, .before_commit = revoke, .is_bundle = true}), Error);
  EXPECT_THAT(message_of([&] {
                save({.target = last, .hook_files = {{"a", ""}}, .is_bundle = true});
              }),
              HasSubstr("a hook has written files"));
  EXPECT_EQ(whole_step(last), 1);
  EXPECT_THAT(stored.list(root), ElementsAre("last.ckpt"));
}

TEST_P(EveryStore, OneFileTakesTheNameOfAFolderOnlyAtAUrl) {
  const Path last = root / "last.ckpt";
  save({.target = last, .step = 1});
  const auto replace = [&] { save({.target = last, .step = 2, .is_bundle = true}); };
  if (GetParam().takes_urls) {
    replace();
  } else {
    EXPECT_THAT(message_of(replace), HasSubstr("is a directory"));
  }
  EXPECT_EQ(whole_step(last), GetParam().takes_urls ? 2 : 1);
}

TEST_P(EveryStore, AJobSavesOneFileFromOneRankAndResumesFromIt) {
  if (!GetParam().takes_urls && store->bucket_at(root) != nullptr) {
    GTEST_SKIP() << "a job reaches its temporary directory only through AnyStore";
  }
  for (const bool writes_jointly : {true, false}) {
    Config config{.checkpoint_dir = root};
    config.writes_joint_files = writes_jointly;
    ThreadGroup::run(3, [&](ThreadGroup& group, int rank) {
      RowTrainer trainer(group, rank, store, config, 4);
      trainer.load();
      EXPECT_EQ(trainer.row == trainer.expected(2), !writes_jointly);
      for (int step = 1; step <= 2; ++step) {
        trainer.step();
        if (rank == 1) trainer.keeper.save({.path = root / "last.ckpt", .is_bundle = true}).wait();
      }
      trainer.keeper.close(std::nullopt);
    });
  }
  EXPECT_THAT(listed_steps(), ElementsAre(4));
  EXPECT_THAT(Checkpoint::hold(*store, root / "last.ckpt")->verify(), IsEmpty());
}

TEST_P(EveryStore, AFileThatMayBeHugeIsWrittenInLargerParts) {
  Bucket* const bucket = store->bucket_at(first);
  if (bucket == nullptr) GTEST_SKIP() << "only a bucket has parts";
  std::string content(17 << 20, 'a');
  content.back() = 'z';
  const std::unique_ptr<OutputFile> output = bucket->create_sized(first, std::uint64_t{100} << 30);
  output->write(0, content.data(), content.size());
  output->finish();
  EXPECT_TRUE(read_whole_file(stored, first, content.size()) == content);
}

template <bool RenamesFiles>
std::shared_ptr<Store> make_mounted() {
  static MountedBucket bucket(posix_file_system(), {RenamesFiles});
  return std::make_shared<BucketStore>(bucket);
}

std::shared_ptr<Store> make_with_template() {
  return std::make_shared<AnyStore>([] { return UrlSettings{{SHARDKEEP_TEST_STORES}, 60}; });
}

INSTANTIATE_TEST_SUITE_P(
    Stores, EveryStore,
    ::testing::Values(StoreKind{"posix", [] { return std::make_shared<PosixStore>(); }},
                      StoreKind{"mounted", make_mounted<true>},
                      StoreKind{"mounted_without_renames", make_mounted<false>},
                      StoreKind{"plugin", make_with_template, true}));

}  // namespace
}  // namespace shardkeep
