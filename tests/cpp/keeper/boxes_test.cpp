// Sharding by hand through the C API: the trainer names its boxes, and core finds their replicas.
#include "reading/checkpoint.h"
#include "shardkeep/abi.hpp"
#include "shardkeep/trainer.h"
#include "support/support.h"

namespace shardkeep {
namespace {

constexpr std::int64_t kBoxedRows = 4;
constexpr std::int64_t kBoxedWidth = 4096;

// Some rows of a tensor, each of whose elements is its own position.
struct HeldRows {
  HeldRows(const std::string& key, std::int64_t first, std::int64_t count)
      : name("model/" + key),
        box{{first, 0}, {count, kBoxedWidth}},
        numbers(counting(first * kBoxedWidth, box.volume())) {}

  std::string name;
  Box box;
  std::vector<std::int64_t> numbers;
};
using RowsOfRank = std::vector<HeldRows>;

class BoxTrainer {
 public:
  BoxTrainer(ThreadGroup& group, int rank, RowsOfRank rows, bool is_split)
      : held(std::move(rows)), group_(group), rank_(rank), is_split_(is_split) {
    auto trainer = make_sized<sk_trainer>();
    trainer.rank = rank;
    trainer.ranks = group.ranks();
    trainer.context = this;
    trainer.all_gather = [](void* context, const void* mine, std::uint64_t bytes, void* all) {
      auto& self = *static_cast<BoxTrainer*>(context);
      self.group_.all_gather(self.rank_, mine, bytes, all);
      return static_cast<sk_error*>(nullptr);
    };
    trainer.describe = [](void* self, const sk_query* query, sk_state* state, std::uint64_t*) {
      if (query->object_count == 0) return static_cast<sk_error*>(nullptr);
      return static_cast<BoxTrainer*>(self)->add(state, (query->parts & SK_PART_STEADY) != 0);
    };
    const sk_config config{sizeof(sk_config), 0, nullptr, "{}"};
    EXPECT_EQ(text_of(sk_keeper_create(&config, &trainer, &keeper)), "");
    const char* name = "model";
    EXPECT_EQ(text_of(sk_keeper_track(keeper, &name, 1)), "");
  }
  ~BoxTrainer() {
    text_of(sk_keeper_close(keeper, nullptr));  // which may repeat a save's failure
    sk_keeper_destroy(keeper);
  }
  BoxTrainer(const BoxTrainer&) = delete;
  BoxTrainer& operator=(const BoxTrainer&) = delete;

  std::string save(const Path& path) const {
    sk_saving* saving = nullptr;
    sk_error* error = sk_keeper_save(keeper, path.c_str(), &saving);
    if (error != nullptr) return text_of(error);
    error = sk_saving_wait(saving);
    sk_saving_destroy(saving);
    return text_of(error);
  }

  std::string load(const Path& path) {
    const auto prepare = [](void* self, const sk_contents* contents, sk_state* state) {
      return contents->object_count == 0 ? nullptr
                                         : static_cast<BoxTrainer*>(self)->add(state, true);
    };
    const sk_receiver receiver{sizeof(sk_receiver), 0, this, prepare};
    return text_of(sk_keeper_load(keeper, path.c_str(), nullptr, 0, &receiver));
  }

  sk_keeper* keeper = nullptr;
  RowsOfRank held;

 private:
  sk_error* add(sk_state* state, bool with_tensors) {
    const Shape shape{kBoxedRows, kBoxedWidth};
    std::vector<sk_tensor> tensors;
    for (HeldRows& rows : held) {
      sk_tensor& tensor = tensors.emplace_back(make_sized<sk_tensor>());
      tensor.name = rows.name.c_str();
      tensor.dtype = "I64";
      // A split object needs neither.
      tensor.spread = is_split_ ? SK_SPREAD_REPLICATED : SK_SPREAD_SHARDED;
      tensor.flags = is_split_ ? 0 : SK_TENSOR_FIND_REPLICAS;
      tensor.ndim = shape.size();
      tensor.shape = shape.data();
      tensor.offsets = rows.box.offsets.data();
      tensor.sizes = rows.box.sizes.data();
      tensor.data = rows.numbers.data();
    }
    auto object = make_sized<sk_object>();
    object.name = "model";
    object.kind = SK_KIND_MODEL;
    object.distributed_type = "dtensor";
    object.flags = is_split_ ? SK_OBJECT_SPLIT : SK_OBJECT_SHARDED;
    object.tensors = tensors.data();
    object.tensor_count = with_tensors ? tensors.size() : 0;
    return sk_state_add(state, &object);
  }

  ThreadGroup& group_;
  const int rank_;
  const bool is_split_;
};

class BoxesByHand : public InDirectory {
 protected:
  // The last rank saves alone. Returns its error, or nothing.
  std::string save(const std::vector<RowsOfRank>& by_rank) {
    std::string error;
    ThreadGroup::run(static_cast<int>(by_rank.size()), [&](ThreadGroup& group, int rank) {
      const BoxTrainer trainer(group, rank, by_rank[rank], is_split);
      EXPECT_EQ(text_of(sk_keeper_mark(trainer.keeper)), "");
      if (rank == group.ranks() - 1) error = trainer.save(path);
      group.barrier();
    });
    EXPECT_EQ(std::filesystem::exists(path), error.empty());
    return error;
  }

  void expect_to_load(const std::vector<RowsOfRank>& by_rank) {
    ThreadGroup::run(static_cast<int>(by_rank.size()), [&](ThreadGroup& group, int rank) {
      BoxTrainer trainer(group, rank, by_rank[rank], is_split);
      for (HeldRows& rows : trainer.held) std::ranges::fill(rows.numbers, -1);
      EXPECT_EQ(trainer.load(path), "");
      for (std::size_t i = 0; i < trainer.held.size(); ++i) {
        EXPECT_EQ(trainer.held[i].numbers, by_rank[rank][i].numbers);
      }
    });
  }

  // In whole rows, which are larger than all that is not a tensor.
  std::uint64_t rows_written() {
    return Checkpoint(files, path).manifest().bytes() / (kBoxedWidth * sizeof(std::int64_t));
  }

  const Path path = root / "saved";
  bool is_split = false;
};

TEST_F(BoxesByHand, ARankMayHoldSeveralUnderOneName) {
  ASSERT_EQ(save({{{"w", 0, 1}, {"w", 2, 1}}, {{"w", 3, 1}, {"w", 1, 1}}}), "");
  expect_to_load({{{"w", 0, 4}}});
  expect_to_load({{{"w", 3, 1}, {"w", 0, 2}}, {{"w", 1, 3}}});
}

TEST_F(BoxesByHand, FoundReplicasAreWrittenOnce) {
  const HeldRows top{"w", 0, 2};
  const HeldRows bottom{"w", 2, 2};
  ASSERT_EQ(save({{top}, {bottom, top}, {top, bottom}}), "");
  EXPECT_EQ(rows_written(), kBoxedRows);
  expect_to_load({{{"w", 0, 4}}});
}

TEST_F(BoxesByHand, ReplicasThatDifferInOneElementCommitNothing) {
  HeldRows odd{"w", 2, 2};
  ++odd.numbers[1234];
  EXPECT_THAT(save({{{"w", 2, 2}}, {{"w", 0, 2}}, {odd}}),
              HasSubstr("rank 0 and rank 2 both hold model/w at [2, 0], with different values"));
}

TEST_F(BoxesByHand, AGapCommitsNothing) {
  EXPECT_THAT(save({{{"w", 0, 2}}, {{"w", 3, 1}}}),
              AllOf(HasSubstr("model/w"), HasSubstr("gap"), HasSubstr("at [0, 0] from rank 0"),
                    HasSubstr("at [3, 0] from rank 1")));
}

TEST_F(BoxesByHand, AnOverlapCommitsNothing) {
  EXPECT_THAT(save({{{"w", 0, 3}}, {{"w", 2, 2}}}),
              AllOf(HasSubstr("model/w"), HasSubstr("overlap"), HasSubstr("at [0, 0] from rank 0"),
                    HasSubstr("at [2, 0] from rank 1")));
}

TEST_F(BoxesByHand, ASplitObjectIsTheUnionOfWhatTheRanksHold) {
  is_split = true;
  const HeldRows first{"first", 0, 4};
  const HeldRows last{"last", 0, 4};
  const HeldRows tied{"tied", 0, 4};
  ASSERT_EQ(save({{first, tied}, {tied, last}}), "");
  EXPECT_EQ(rows_written(), 3 * kBoxedRows);
  expect_to_load({{last}, {tied}, {first}});
  is_split = false;
  expect_to_load({{first, last, tied}});
}

}  // namespace
}  // namespace shardkeep
