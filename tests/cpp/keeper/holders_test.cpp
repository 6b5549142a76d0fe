// A model whose tensors are each held by a group of ranks, as the stages of a pipeline are.
#include "store/posix/posix_store.h"
#include "support/row_trainer.h"

namespace shardkeep {
namespace {

class Holders : public InDirectory {
 protected:
  // Rank r holds the tensor of `stages[r]`. Returns each rank's error, or nothing.
  Names on_ranks(const Names& stages, const std::function<void(RowTrainer&, int rank)>& script) {
    Names errors(stages.size());
    ThreadGroup::run(static_cast<int>(stages.size()), [&](ThreadGroup& group, int rank) {
      const auto is_same = [&](const std::string& stage) { return stage == stages[rank]; };
      const RowTrainer::Holding holding{
          .key = stages[rank],
          .rows = 1,
          .row = 0,
          .replica = static_cast<std::uint32_t>(
              std::count_if(stages.begin(), stages.begin() + rank, is_same)),
          .replicas = static_cast<std::uint32_t>(std::ranges::count_if(stages, is_same)),
          .first = stages[rank][0]};
      RowTrainer trainer(group, rank, std::make_shared<PosixStore>(posix_file_system()),
                         {.checkpoint_dir = root / "run"}, kWidth, holding);
      try {
        script(trainer, rank);
      } catch (const Error& error) {
        errors[rank] = error.what();
      }
      trainer.keeper.close(std::nullopt);
    });
    return errors;
  }

  void SetUp() override {
    InDirectory::SetUp();
    const Names errors = on_ranks({"a", "a", "b", "b"}, [](RowTrainer& trainer, int rank) {
      trainer.step();
      if (rank == 3) trainer.keeper.save({}).wait();
      trainer.step();
    });
    ASSERT_THAT(errors, testing::Each(""));
  }

  static constexpr std::int64_t kWidth = 4096;
};

TEST_F(Holders, EachTensorIsWrittenOnce) {
  const Checkpoint checkpoint(posix_file_system(), root / "run/checkpoint-1");
  const std::uint64_t bytes = 2 * kWidth * sizeof(std::int64_t);
  EXPECT_THAT(checkpoint.manifest().bytes(),
              testing::AllOf(testing::Ge(bytes), testing::Lt(bytes + bytes / 2)));
}

TEST_F(Holders, OtherGroupsLoadThem) {
  const Names errors = on_ranks({"b", "a", "b"}, [](RowTrainer& trainer, int /*rank*/) {
    trainer.load();
    EXPECT_EQ(trainer.row, trainer.expected(1));
  });
  EXPECT_THAT(errors, testing::Each(""));
}

TEST_F(Holders, ATensorThatNoRankHoldsFailsTheLoadOnAll) {
  const Names errors =
      on_ranks({"a", "a"}, [](RowTrainer& trainer, int /*rank*/) { trainer.load(); });
  EXPECT_THAT(errors, testing::Each(HasSubstr("Only in the checkpoint: b")));
}

}  // namespace
}  // namespace shardkeep
