// One rank's handle on Shardkeep. It mirrors Python's Keeper, but is told of steps and marks.
#pragma once

#include <ATen/core/Generator.h>
#include <torch/nn/module.h>
#include <torch/optim/optimizer.h>
#include <torch/optim/schedulers/lr_scheduler.h>

#include <cstdint>
#include <exception>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shardkeep/libtorch/error.hpp"
#include "shardkeep/libtorch/fields.hpp"
#include "shardkeep/libtorch/unit.hpp"
#include "shardkeep/libtorch/world.hpp"
#include "shardkeep/trainer.h"

namespace shardkeep {
namespace detail {

class Tracked;
class Trainer;

// A module or its holder, as an argument.
struct ModulePointer : std::shared_ptr<torch::nn::Module> {
  template <typename Impl>
  ModulePointer(const torch::nn::ModuleHolder<Impl>& holder) : shared_ptr(holder.ptr()) {}
  template <std::derived_from<torch::nn::Module> Impl>
  ModulePointer(std::shared_ptr<Impl> module) : shared_ptr(std::move(module)) {}
};

}  // namespace detail

using TensorMap = std::map<std::string, at::Tensor>;

// At most one of these. With neither: $SHARDKEEP_CONFIG, ./shardkeep.toml, the defaults.
struct Config {
  std::filesystem::path path;
  std::string json;  // the same tables and keys as the TOML file
};

// What is left out is as configured. If nothing chooses the units, every Unit is one.
struct ShardOptions {
  std::vector<std::string> units;  // classes, without a namespace or "Impl"
  std::int64_t unit_size = 0;
  std::optional<at::ScalarType> compute;
};

// May outlive its keeper, and any thread may use it.
class Saving {
 public:
  std::filesystem::path path() const;
  bool done() const;
  // Returns the path once the checkpoint is committed, or throws why it never will be.
  std::filesystem::path wait() const;
  // Waits only for the commit in checkpoint.local_dir, if the save goes through that.
  void wait_locally() const;
  // Its bytes and times, once it is committed.
  std::optional<sk_save_report> report() const;

 private:
  friend class Keeper;
  explicit Saving(sk_saving* handle) : handle_(handle, sk_saving_destroy) {}
  std::shared_ptr<sk_saving> handle_;
};

// For one thread at a time. Its calls throw Error. It shares the ownership of models and
// optimizers, since other ranks may read those until it closes. All else that it tracks must only
// last until the last call before close().
class Keeper {
 public:
  // All ranks.
  explicit Keeper(const Config& config = {},
                  std::shared_ptr<World> world = World::from_environment());
  // Closes, and prints what close() would throw. On an exception it leaves without waiting.
  ~Keeper();
  Keeper(const Keeper&) = delete;
  Keeper& operator=(const Keeper&) = delete;

  World& world() const { return *world_; }

  // All ranks. Has the configured strategy shard the model's training, in place.
  template <typename Impl>
  Unit<Impl> shard(Unit<Impl> model, const ShardOptions& options = {}) {
    shard_module(model.ptr(), options);
    return model;
  }

  // Adds an object to what is saved and loaded. A name that is tracked already now stands for it.
  void track(const std::string& name, const detail::ModulePointer& model);
  // One of torch::optim's classes, or any other with its format.
  void track(const std::string& name, std::shared_ptr<torch::optim::Optimizer> optimizer,
             std::optional<OptimizerFormat> format = std::nullopt);
  // Its count of steps. The rates are the optimizer's.
  void track(const std::string& name, torch::optim::LRScheduler& scheduler);
  // Variables that are the same on all ranks. They are read and written in this rank's own calls.
  void track(const std::string& name, Fields fields);
  // Variables that each rank has for itself. They are copied at every step and mark.
  void track_per_rank(const std::string& name, Fields fields);
  void track(const std::string& name, at::Generator generator);

  // In place of optimizer.step(), for all optimizers of tracked or sharded weights.
  at::Tensor step(torch::optim::Optimizer& optimizer,
                  const std::function<at::Tensor()>& closure = nullptr);
  // Counts a step that all ranks leave out.
  void skip_step(torch::optim::Optimizer& optimizer);
  // All ranks, at the end of the loop body: other ranks may read this one from here on. A save
  // that the configuration asks for is made here, and after a signal it throws SK_ERROR_PREEMPTED.
  void mark();
  // Any rank: gives a number to the saves of this step, for checkpoint.keep_best.
  void set_metric(const std::string& name, double value);
  // On a GPU: before a collective on a group that is not the world's, if state has changed since
  // the mark.
  void note_stream();
  // The steps that the first optimizer has attempted, those before a load included.
  std::int64_t step() const;

  // Any rank or all. An empty path means <checkpoint.dir>/checkpoint-<step>.
  Saving save(const std::filesystem::path& path = {});
  // All ranks. Returns the step. An empty path means the newest whole checkpoint, if there is any.
  std::int64_t load(const std::filesystem::path& path = {},
                    const std::optional<std::vector<std::string>>& only = std::nullopt);
  // Any rank or all: one object's whole tensors, or those that match the shell patterns.
  TensorMap state_dict(const std::string& name, const std::vector<std::string>& keys = {});
  // Any rank or all: fills a model of the same class that is not sharded, to run it on one rank.
  void gather(const std::string& name, const detail::ModulePointer& copy);
  // Any rank or all: writes a model in Hugging Face's safetensors layout.
  void export_model(const std::string& name, const std::filesystem::path& directory,
                    const std::vector<std::string>& keys = {});
  // Finishes pending saves, and serves the other ranks until they close too.
  void close();

 private:
  void shard_module(const std::shared_ptr<torch::nn::Module>& root, const ShardOptions& options);
  void add(const std::string& name, std::shared_ptr<detail::Tracked> object);
  void track_all(std::map<std::string, std::shared_ptr<detail::Tracked>> objects,
                 std::vector<std::string> added);
  void end_step(const std::string& optimizer);

  const std::shared_ptr<World> world_;
  const std::unique_ptr<detail::Trainer> trainer_;
  const int exceptions_ = std::uncaught_exceptions();
  sk_keeper* handle_ = nullptr;
  std::shared_ptr<sk_keeper> shared_handle_;  // which the world's gates hold weakly
};

// Verifies a checkpoint and gives its tensors, with no keeper: "model/head.weight" and so on.
TensorMap read(const std::filesystem::path& path);

}  // namespace shardkeep
