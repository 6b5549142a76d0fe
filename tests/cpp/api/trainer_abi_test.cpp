// libshardkeep.so as a trainer with no torch uses it: threads for ranks, flat ranges for shards,
// explicit marks, and no counts of collectives.
#include <cstring>

#include "shardkeep/abi.hpp"
#include "shardkeep/trainer.h"
#include "state/abi_state.h"
#include "support/support.h"

namespace shardkeep {
namespace {

// Holds an equal run of one tensor's elements.
class FlatTrainer {
 public:
  FlatTrainer(ThreadGroup& group, int rank, Shape shape, const Path& directory)
      : group_(group), rank_(rank), shape_(std::move(shape)) {
    const int ranks = group.ranks();
    begin = element_count(shape_) * rank / ranks;
    numbers.resize(element_count(shape_) * (rank + 1) / ranks - begin);

    auto trainer = make_sized<sk_trainer>();
    trainer.rank = rank;
    trainer.ranks = ranks;
    trainer.context = this;
    trainer.all_gather = all_gather;
    trainer.describe = describe;
    const std::string json =
        fmt::format(R"({{"checkpoint": {{"dir": "{}"}}}})", directory.string());
    const sk_config config{sizeof(sk_config), 0, nullptr, json.c_str()};
    EXPECT_EQ(text_of(sk_keeper_create(&config, &trainer, &keeper)), "");
    const std::array names{"model", "optimizer"};
    EXPECT_EQ(text_of(sk_keeper_track(keeper, names.data(), names.size())), "");
  }
  ~FlatTrainer() {
    EXPECT_EQ(text_of(sk_keeper_close(keeper, nullptr)), "");
    sk_keeper_destroy(keeper);
  }
  FlatTrainer(const FlatTrainer&) = delete;
  FlatTrainer& operator=(const FlatTrainer&) = delete;

  // Step k leaves 1000 * k plus its position in each element.
  void step(std::int64_t number) {
    group_.barrier();  // as reducing the gradients would
    EXPECT_EQ(text_of(sk_keeper_fence(keeper, "optimizer")), "");
    std::iota(numbers.begin(), numbers.end(), 1000 * number + begin);
    EXPECT_EQ(text_of(sk_keeper_end_step(keeper, "optimizer")), "");
    EXPECT_EQ(text_of(sk_keeper_mark(keeper)), "");
  }

  std::string load(const Path& path) {
    const sk_receiver receiver{sizeof(sk_receiver), 0, this, prepare, nullptr};
    return text_of(sk_keeper_load(keeper, path.c_str(), nullptr, 0, &receiver));
  }

  sk_keeper* keeper = nullptr;
  std::int64_t begin = 0;
  std::vector<std::int64_t> numbers;

 private:
  static sk_error* all_gather(void* context, const void* mine, std::uint64_t bytes, void* all) {
    auto& self = *static_cast<FlatTrainer*>(context);
    self.group_.all_gather(self.rank_, mine, bytes, all);
    return nullptr;
  }

  static sk_error* describe(void* context, const sk_query* query, sk_state* state,
                            std::uint64_t* /*token*/) {
    for (std::uint64_t i = 0; i < query->object_count; ++i) {
      const bool steady = (query->parts & SK_PART_STEADY) != 0;
      sk_error* error = static_cast<FlatTrainer*>(context)->add(state, query->objects[i], steady);
      if (error != nullptr) return error;
    }
    return nullptr;
  }

  static sk_error* prepare(void* context, const sk_contents* /*contents*/, sk_state* state) {
    return static_cast<FlatTrainer*>(context)->add(state, "model", true);
  }

  sk_error* add(sk_state* state, const char* name, bool with_tensor) {
    auto tensor = make_sized<sk_tensor>();
    tensor.name = "model/w";
    tensor.dtype = "I64";
    tensor.spread = SK_SPREAD_SHARDED;
    tensor.flags = SK_TENSOR_FLAT;
    tensor.ndim = shape_.size();
    tensor.shape = shape_.data();
    tensor.flat_begin = begin;
    tensor.flat_count = std::ssize(numbers);
    tensor.data = numbers.data();

    const bool is_model = std::strcmp(name, "model") == 0;
    auto object = make_sized<sk_object>();
    object.name = name;
    object.kind = is_model ? SK_KIND_MODEL : SK_KIND_OPTIMIZER;
    object.distributed_type = "dtensor";
    object.tensors = &tensor;
    object.tensor_count = is_model && with_tensor ? 1 : 0;
    return sk_state_add(state, &object);
  }

  ThreadGroup& group_;
  const int rank_;
  const Shape shape_;
};

class TrainerAbi : public InDirectory {
 protected:
  template <typename Script>
  void on_ranks(int ranks, const Shape& shape, const Script& script) {
    ThreadGroup::run(ranks, [&](ThreadGroup& group, int rank) {
      FlatTrainer trainer(group, rank, shape, root);
      script(trainer, rank);
    });
  }
};

TEST_F(TrainerAbi, FlatRangesSavedFromAnyRankLoadOnAnyNumberOfRanks) {
  constexpr int kSteps = 3;
  Dice dice;
  for (int trial = 0; trial < 12; ++trial) {
    const Shape shape = dice.shape();
    const auto savers = static_cast<int>(dice.roll(1, 5));
    on_ranks(savers, shape, [&](FlatTrainer& trainer, int rank) {
      for (int step = 1; step <= kSteps; ++step) {
        trainer.step(step);
        if (rank != step % savers) continue;
        EXPECT_EQ(text_of(sk_keeper_save(trainer.keeper, nullptr, nullptr)), "");
      }
    });
    on_ranks(static_cast<int>(dice.roll(1, 5)), shape, [&](FlatTrainer& trainer, int) {
      for (std::int64_t step = 1; step <= kSteps; ++step) {
        EXPECT_EQ(trainer.load(root / fmt::format("checkpoint-{}", step)), "");
        EXPECT_EQ(trainer.numbers, counting(1000 * step + trainer.begin, trainer.numbers.size()));
        std::int64_t resumed = 0;
        EXPECT_EQ(text_of(sk_keeper_step(trainer.keeper, &resumed)), "");
        EXPECT_EQ(resumed, step);
      }
    });
  }
}

TEST_F(TrainerAbi, NumberedSavesTakeTheCallersFilesAndGoOnFromWhatIsThere) {
  create_directories(files, root / "checkpoint_7");
  on_ranks(3, {4}, [&](FlatTrainer& trainer, int rank) {
    auto options = make_sized<sk_save_options>();
    options.flags = SK_SAVE_NUMBERED | SK_SAVE_AWAITED;
    options.context = &rank;
    options.attach = [](void* context, const char* directory, const sk_callers* callers) {
      write_whole_file(posix_file_system(),
                       Path(directory) / std::to_string(*static_cast<int*>(context)),
                       fmt::format("{} from {}", callers->count, callers->lowest));
      return static_cast<sk_error*>(nullptr);
    };
    EXPECT_EQ(text_of(sk_keeper_save_with(trainer.keeper, &options, nullptr)), "");
    const char* found = nullptr;
    EXPECT_EQ(text_of(sk_keeper_find(trainer.keeper, nullptr, nullptr, &found)), "");
    EXPECT_EQ(found, root / "checkpoint_8");

    auto callers = make_sized<sk_callers>();
    if (rank == 0) return;
    EXPECT_EQ(text_of(sk_keeper_call_roll(trainer.keeper, "a topic", &callers)), "");
    EXPECT_EQ(std::pair(callers.count, callers.lowest), std::pair(2U, 1U));
  });
  for (const char* name : {"0", "1", "2"}) {
    EXPECT_EQ(read_whole_file(files, root / "checkpoint_8" / name, 99), "3 from 0");
  }
}

TEST_F(TrainerAbi, AnExportGetsTheCallersConfig) {
  on_ranks(2, {4}, [&](FlatTrainer& trainer, int rank) {
    trainer.step(1);
    auto selection = make_sized<sk_selection>();
    selection.object = "model";
    if (rank == 0) return;
    EXPECT_EQ(text_of(sk_keeper_export(trainer.keeper, &selection, (root / "out").c_str(), "{}")),
              "");
  });
  EXPECT_THAT(files.list(root / "out"), ElementsAre("config.json", "model.safetensors"));
  EXPECT_EQ(read_whole_file(files, root / "out/config.json", 99), "{}");
}

TEST(AbiState, ABoxWithSizesAndNoOffsetsIsNotTakenForTheWhole) {
  const std::array<std::int64_t, 2> extents{4, 2};
  auto tensor = make_sized<sk_tensor>();
  tensor.name = "model/w";
  tensor.dtype = "I64";
  tensor.ndim = 1;
  tensor.shape = extents.data();
  tensor.sizes = &extents[1];
  auto object = make_sized<sk_object>();
  object.name = "model";
  object.tensors = &tensor;
  object.tensor_count = 1;
  EXPECT_THAT(message_of([&] { object_from_abi(&object); }), HasSubstr("both offsets and sizes"));
}

TEST_F(TrainerAbi, ASavingOutlivesItsKeeper) {
  sk_saving* saving = nullptr;
  on_ranks(1, {4}, [&](FlatTrainer& trainer, int) {
    EXPECT_EQ(text_of(sk_keeper_save(trainer.keeper, nullptr, &saving)), "");
  });
  EXPECT_EQ(sk_saving_done(saving), 1);
  EXPECT_EQ(text_of(sk_saving_wait(saving)), "");
  EXPECT_EQ(sk_saving_path(saving), root / "checkpoint-0");
  sk_saving_destroy(saving);
}

TEST_F(TrainerAbi, AWrongCallIsAnErrorAndLeavesItsOutputAlone) {
  sk_keeper* keeper = nullptr;
  EXPECT_EQ(text_of(sk_keeper_create(nullptr, nullptr, &keeper)), "the argument 'trainer' is NULL");
  const auto blank = make_sized<sk_trainer>();
  EXPECT_EQ(text_of(sk_keeper_create(nullptr, &blank, &keeper)), "there is no rank 0 of 0");
  EXPECT_EQ(keeper, nullptr);
  on_ranks(1, {4}, [&](FlatTrainer& trainer, int) {
    EXPECT_EQ(text_of(sk_keeper_fence(trainer.keeper, "model")),
              "'model' is not a tracked optimizer; track it first");
    trainer.begin = 1;
    sk_saving* saving = nullptr;
    EXPECT_THAT(text_of(sk_keeper_save(trainer.keeper, nullptr, &saving)),
                HasSubstr("lies outside"));
    EXPECT_EQ(saving, nullptr);
  });
}

}  // namespace
}  // namespace shardkeep
