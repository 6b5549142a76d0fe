// The order of a keeper's copies among a trainer's work, on GPUs that are as late as can be.
#include <latch>

#include "keeper/keeper.h"
#include "reading/checkpoint.h"
#include "shardkeep/abi.hpp"
#include "state/abi_state.h"
#include "store/posix/posix_store.h"
#include "support/failing_file_system.h"
#include "support/late_gpus.h"
#include "support/support.h"

namespace shardkeep {
namespace {

// A whole tensor is 9.2 MiB: more than a small pool, and than what a device moves at once.
constexpr std::int64_t kRows = 6;
constexpr std::int64_t kColumns = 200'000;
constexpr std::int64_t kPerValue = 10'000'000;

// Holds some rows of a "model" and of an "ema", which it updates after the step's mark.
class GpuTrainer {
 public:
  GpuTrainer(ThreadGroup& group, LateGpus& gpus, int rank, const Config& config, FileSystem& files,
             bool is_transposed)
      : group_(group),
        gpus_(gpus),
        rank_(rank),
        box_{{kRows / group.ranks() * rank, 0}, {kRows / group.ranks(), kColumns}},
        strides_(is_transposed ? Shape{1, box_.sizes[0]} : Shape{kColumns, 1}),
        memory_{{"model", gpus.allocate(bytes())}, {"ema", gpus.allocate(bytes())}},
        keeper(
            std::make_shared<PosixStore>(files), [&] { return config; }, trainer()) {
    keeper.track({"model", "optimizer", "ema"});
  }
  ~GpuTrainer() { keeper.close(std::nullopt); }
  GpuTrainer(const GpuTrainer&) = delete;
  GpuTrainer& operator=(const GpuTrainer&) = delete;

  // Each element gets kPerValue * value plus its position.
  void queue_write(const std::string& object, std::int64_t value) {
    gpus_.queue(stream(), [=, this] {
      visit(object, [&](std::int64_t& one, std::int64_t at) { one = kPerValue * value + at; });
    });
  }

  // A forward notes the stream also where that is stuck already.
  void queue_backward() {
    for (int collective = 0; collective < 2; ++collective) {
      keeper.note_stream();
      gpus_.queue_collective(rank_);
    }
  }

  void step(std::int64_t number) {
    queue_backward();
    keeper.fence("optimizer");
    queue_write("model", number);
    keeper.end_step("optimizer");
    queue_write("ema", -number);
  }

  void hurry() { gpus_.hurry(stream()); }

  bool holds(const std::string& object, std::int64_t value) {
    hurry();
    bool all = true;
    visit(object, [&](std::int64_t one, std::int64_t at) { all &= one == kPerValue * value + at; });
    return all;
  }

  void load(const Path& path) {
    const auto prepare = [](void* self, const sk_contents* contents, sk_state* state) {
      for (const sk_object& object : read_sized_array(contents->objects, contents->object_count)) {
        static_cast<GpuTrainer*>(self)->add(state, object.name, SK_PART_STEADY);
      }
      return kFine;
    };
    keeper.load(path, std::nullopt, {sizeof(sk_receiver), 0, this, prepare, nullptr});
  }

  std::vector<std::int64_t> gather_model() {
    std::vector<std::int64_t> numbers(kRows * kColumns);
    const auto prepare = [](void* whole, const sk_contents*, sk_state* state) {
      const Shape shape{kRows, kColumns};
      const View view = view_of(*static_cast<decltype(numbers)*>(whole), Box::whole(shape));
      const TensorInfo info = make_tensor_info("model/w", "I64", shape, SK_ERROR_CALL);
      state->objects.push_back({.name = "model", .tensors = {{.info = info, .views = {view}}}});
      return kFine;
    };
    keeper.gather({"model"}, {sizeof(sk_receiver), 0, &numbers, prepare, nullptr});
    return numbers;
  }

 private:
  static constexpr sk_error* kFine = nullptr;

  std::uint64_t bytes() const { return box_.volume() * sizeof(std::int64_t); }
  LateGpus::Stream& stream() { return gpus_.trainers_stream(rank_); }

  template <typename Action>
  void visit(const std::string& object, const Action& action) {
    auto* numbers = reinterpret_cast<std::int64_t*>(gpus_.reach(memory_.at(object)));
    const std::int64_t down = strides_[0];
    const std::int64_t across = strides_[1];
    for (std::int64_t row = 0; row < box_.sizes[0]; ++row) {
      const std::int64_t first = (box_.offsets[0] + row) * kColumns;
      for (std::int64_t column = 0; column < kColumns; ++column) {
        action(numbers[row * down + column * across], first + column);
      }
    }
  }

  Trainer trainer() {
    auto table = make_sized<sk_trainer>();
    table.rank = rank_;
    table.ranks = group_.ranks();
    table.context = this;
    table.all_gather = [](void* context, const void* mine, std::uint64_t bytes, void* all) {
      auto& self = *static_cast<GpuTrainer*>(context);
      self.group_.all_gather(self.rank_, mine, bytes, all);
      return kFine;
    };
    table.describe = [](void* self, const sk_query* query, sk_state* state, std::uint64_t*) {
      for (const char* name : std::span(query->objects, query->object_count)) {
        static_cast<GpuTrainer*>(self)->add(state, name, query->parts);
      }
      return kFine;
    };
    table.count_collectives = [](void* self, sk_counts* sink) {
      sink->counts["all"] = static_cast<GpuTrainer*>(self)->stream().collectives_queued;
      return kFine;
    };
    table.current_stream = [](void* self, std::uint32_t, void** stream) {
      *stream = &static_cast<GpuTrainer*>(self)->stream();
      return kFine;
    };
    return Trainer(&table);
  }

  void add(sk_state* state, const std::string& name, std::uint32_t parts) {
    const std::string tensor_name = name + "/w";
    const Shape shape{kRows, kColumns};
    const bool is_optimizer = name == "optimizer";
    auto tensor = make_sized<sk_tensor>();
    tensor.name = tensor_name.c_str();
    tensor.dtype = "I64";
    tensor.spread = SK_SPREAD_SHARDED;
    tensor.ndim = shape.size();
    tensor.shape = shape.data();
    tensor.offsets = box_.offsets.data();
    tensor.sizes = box_.sizes.data();
    tensor.strides = strides_.data();
    tensor.data = is_optimizer ? nullptr : memory_.at(name);
    tensor.device = gpus_.number(rank_);

    const std::uint64_t size = bytes();
    auto object = make_sized<sk_object>();
    object.name = name.c_str();
    object.kind = is_optimizer ? SK_KIND_OPTIMIZER : SK_KIND_MODEL;
    object.distributed_type = "dtensor";
    object.tensors = &tensor;
    object.tensor_count = !is_optimizer && (parts & SK_PART_STEADY) != 0 ? 1 : 0;
    object.span_addresses = &tensor.data;
    object.span_bytes = &size;
    object.span_devices = &tensor.device;
    object.span_count = !is_optimizer && (parts & SK_PART_WATCH) != 0 ? 1 : 0;
    state->objects.push_back(object_from_abi(&object));
  }

  ThreadGroup& group_;
  LateGpus& gpus_;
  const int rank_;
  const Box box_;
  const Shape strides_;
  const std::map<std::string, std::byte*> memory_;

 public:
  Keeper keeper;
};

class OnLateGpus : public InDirectory {
 protected:
  OnLateGpus() { config.checkpoint_dir = root; }

  void on_ranks(int ranks, const std::function<void(GpuTrainer&, int rank)>& script) {
    gpus = std::make_unique<LateGpus>(ranks);
    ThreadGroup::run(ranks, [&](ThreadGroup& group, int rank) {
      GpuTrainer trainer(group, *gpus, rank, config, *through, is_transposed);
      script(trainer, rank);
    });
  }

  bool has_saved(std::int64_t step) {
    Checkpoint checkpoint(files, root / fmt::format("checkpoint-{}", step));
    checkpoint.open(std::nullopt, false);
    const auto has = [&](const char* name, std::int64_t value) {
      std::vector<std::int64_t> numbers(kRows * kColumns);
      checkpoint.read(*checkpoint.find(name), view_of(numbers, Box::whole({kRows, kColumns})));
      return numbers == counting(kPerValue * value, kRows * kColumns);
    };
    return checkpoint.verify().empty() && has("model/w", step) && has("ema/w", -step);
  }

  Config config;
  FileSystem* through = &files;
  bool is_transposed = false;
  std::unique_ptr<LateGpus> gpus;
};

TEST_F(OnLateGpus, ACopyHasWhatWasQueuedBeforeTheCallAndNothingAfter) {
  for (const std::int64_t pool_mib : {4, 64}) {
    config.pool_mib = pool_mib;
    on_ranks(1, [&](GpuTrainer& trainer, int) {
      trainer.step(1);
      const Saving saving = trainer.keeper.save({});
      trainer.queue_write("model", 7);
      trainer.queue_write("ema", 7);
      trainer.hurry();
      saving.wait();
    });
    EXPECT_TRUE(has_saved(1)) << pool_mib;
    files.remove(root / "checkpoint-1");
  }
}

TEST_F(OnLateGpus, TheFenceHoldsAStepUntilALazyCopyHasArrived) {
  config.lazy = true;
  on_ranks(2, [&](GpuTrainer& trainer, int) {
    trainer.step(1);
    trainer.keeper.save({});
    trainer.step(2);
    trainer.hurry();
  });
  EXPECT_TRUE(has_saved(1));
}

TEST_F(OnLateGpus, PeersWhoseStreamsAreStuckGiveWhatTheyQueuedBeforeThat) {
  on_ranks(3, [&](GpuTrainer& trainer, int rank) {
    for (int step = 1; step <= 3; ++step) {
      trainer.step(step);
      if (rank == step - 1) trainer.keeper.save({});
    }
  });
  for (int step = 1; step <= 3; ++step) EXPECT_TRUE(has_saved(step)) << step;
}

TEST_F(OnLateGpus, AHostThatRunsAheadOfItsGpuBeginsNoStepBeforeTheCaller) {
  std::latch is_ahead(1);
  on_ranks(2, [&](GpuTrainer& trainer, int rank) {
    trainer.step(1);
    if (rank == 0) {
      is_ahead.wait();
      EXPECT_EQ(trainer.gather_model(), counting(kPerValue, kRows * kColumns));
      trainer.keeper.save({});
    } else {
      is_ahead.count_down();
    }
    trainer.step(2);
    trainer.step(3);
  });
  EXPECT_TRUE(has_saved(1));
}

TEST_F(OnLateGpus, ARewriteThatOneRankHasOnlyQueuedFailsTheSave) {
  for (const int rewriter : {0, 1}) {
    on_ranks(2, [&](GpuTrainer& trainer, int rank) {
      trainer.step(1);
      if (rank == rewriter) trainer.queue_write("model", 7);
      if (rank == 0) {
        EXPECT_THAT(message_of([&] { trainer.keeper.save({}); }),
                    AllOf(HasSubstr("'model'"), HasSubstr("on all ranks")));
      }
      trainer.step(2);
    });
    EXPECT_THAT(files.list(root), IsEmpty());
  }
}

TEST_F(OnLateGpus, ALoadFollowsWhatIsQueuedOnAnyLayout) {
  for (const bool saves_transposed : {false, true}) {
    is_transposed = saves_transposed;
    on_ranks(2, [&](GpuTrainer& trainer, int) {
      trainer.step(1);
      trainer.keeper.save({});
    });
    is_transposed = !saves_transposed;
    for (const int ranks : {1, 3}) {
      on_ranks(ranks, [&](GpuTrainer& trainer, int) {
        trainer.queue_write("model", 7);
        trainer.load(root);
        EXPECT_TRUE(trainer.holds("model", 1));
        EXPECT_TRUE(trainer.holds("ema", -1));
      });
    }
  }
}

TEST_F(OnLateGpus, AFailedSaveLeavesNoCopyQueued) {
  config.pool_mib = 6;
  for (int failing = 0; failing < 8; ++failing) {
    FailingFileSystem faulty(failing, false);
    through = &faulty;
    on_ranks(1, [&](GpuTrainer& trainer, int) {
      trainer.step(1);
      EXPECT_THAT(message_of([&] { trainer.keeper.save({}).wait(); }), HasSubstr("injected"));
      EXPECT_TRUE(gpus->are_idle());
    });
  }
}

TEST(Devices, OneThatCannotBeOpenedIsAnError) {
  EXPECT_THAT([] { Device::find(SK_CUDA_DEVICE(4000)); },
              ::testing::ThrowsMessage<std::exception>(HasSubstr("CUDA")));
}

}  // namespace
}  // namespace shardkeep
