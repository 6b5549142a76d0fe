// One rank's handle on the library. sdk/include/shardkeep/trainer.h documents each call.
// keeper.cpp has its life and its steps, keeper_calls.cpp the calls that make requests, and
// keeper_turns.cpp the saves that it makes unasked.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "agent/agent.h"
#include "agent/replica_check.h"
#include "agent/saving.h"
#include "coordinator/coordinator_thread.h"
#include "coordinator/relay_thread.h"
#include "keeper/hurry.h"
#include "ops/job/job.h"
#include "ops/load/load.h"
#include "training/sharding.h"

namespace shardkeep {

struct Selection {
  std::string object;
  Names patterns;
  std::uint64_t max_file_bytes = 0;
};

struct SaveOptions {
  std::optional<Path> path;
  std::int64_t least_number = -1;  // as in Spec
  std::int64_t keep = 0;
  std::optional<Path> spared;
  bool awaited = false;
  bool is_bundle = false;
  // Needed for a numbered save.
  std::function<void(const Path& draft, const std::vector<int>& callers, bool takes_orders)> attach;
};

// For the trainer's thread.
class Keeper {
 public:
  // The configuration is read in here, so that a mistake on one rank reaches all.
  Keeper(const std::shared_ptr<Store>& store, const std::function<Config()>& read_config,
         const Trainer& trainer);
  ~Keeper();
  Keeper(const Keeper&) = delete;
  Keeper& operator=(const Keeper&) = delete;

  const Config& config() const { return config_; }
  std::unique_ptr<Sharding> shard(const sk_model& model, const sk_lender& lender);

  void track(const Names& objects);
  // For any thread.
  bool is_split(const std::string& model) const;
  void fence(const std::optional<std::string>& optimizer);
  void end_step(const std::string& optimizer);
  void mark();
  void note_stream() { agent_->timeline().record(); }
  // For any thread.
  Collectives& collectives() const { return agent_->collectives(); }
  std::int64_t step() const;
  void set_steps(const std::string& optimizer, std::int64_t steps);

  bool is_due() const;
  void save_if_due(std::uint32_t place, bool at_fence = false);
  void claim(const std::optional<Path>& directory);
  void remove(const Path& checkpoint);
  bool takes_bundle(const Path& path);
  void set_metric(const std::string& name, double value);

  Saving save(const SaveOptions& options);
  void gather(const Selection& selection, const sk_receiver& receiver);
  void export_to(const Selection& selection, const Path& directory, const std::string& config_json);
  std::vector<int> call_roll(const std::string& topic);
  const Path& find(const std::optional<Path>& path, const std::string& needed);
  void load(const std::optional<Path>& path, const std::optional<Names>& only,
            const sk_receiver& receiver);

  // For any thread.
  void wait_until_unneeded() const { agent_->wait_until_unneeded(); }
  void begin_close();
  void close(const std::optional<std::string>& failure);

 private:
  // Spans one call by the trainer. Only one that `only_reads` may be made in a save's hook.
  class Entered {
   public:
    explicit Entered(Keeper& keeper, bool only_reads = false);
    ~Entered();
    Entered(const Entered&) = delete;
    Entered& operator=(const Entered&) = delete;

   private:
    Keeper& keeper_;
    const DeviceWatch::Scope deadlines_;
  };

  // How the calls are made while the keeper saves unasked.
  struct Unasked {
    Occasion occasion = Occasion::kCalled;
    bool as_of_mark = false;
    bool is_awaited = false;
    bool ends_job = false;
    bool has_other_model = false;
    double least_timeout_seconds = 0;
  };

  const Trainer& trainer() const { return agent_->trainer(); }
  Names tracked_names() const;
  void check_tracked(const std::string& object) const;
  Mark make_mark(Names objects);
  void wait_until_unread();
  void note_load(const Load::Result& result);
  std::shared_ptr<Call> prepare_call(Spec& spec, const Names& objects);
  RequestPointer make_call(const Spec& spec, std::shared_ptr<Call> call, Phase awaited);
  void await(const Spec& spec, Request& request, Phase awaited);
  void attach(const SaveOptions& options, const Spec& spec, const RequestPointer& request,
              const Call& first);
  void converse_to_load(const std::function<void(Load&)>& part, const sk_receiver& receiver);
  void drain_again_if_failed();
  void forget_failed_drain(const FileSet& delivered);
  RequestPointer begin_drain(const FileSet& copy, Occasion occasion);
  void warn_if_step_is_stuck(const Spec& spec, const Call& call);
  void catch_signals();
  void save_unasked(const Unasked& how);
  [[noreturn]] void stop(const std::string& reason, bool has_saved);
  Samples sample_first_model();
  void check_access(bool writes);
  void claim_named_directory();
  void throw_unseen_failure(std::size_t count);
  void leave(const std::string& failure);

  std::shared_ptr<Job> job_;
  std::shared_ptr<CoordinatorThread> coordinator_;  // on rank 0
  std::unique_ptr<RelayThread> relay_;  // on the lowest of several ranks on another host
  const std::shared_ptr<Agent> agent_;
  const std::shared_ptr<Hurry> hurry_;

  std::atomic<bool> entered_ = false;
  std::atomic<bool> attaching_ = false;
  bool closed_ = false;
  Config config_;  // outlives the job
  bool catches_signals_ = false;
  Unasked unasked_;
  Samples model_when_due_;
  std::optional<bool> checked_writing_;  // once it has checked reading
  bool has_tried_to_claim_ = false;
  Found found_;
  State tracked_;  // without tensors or values
  std::optional<ReplicaCheck> replica_check_;
  std::shared_ptr<const Samples> trainable_shapes_;  // as they were tracked
  Names not_loaded_;
  std::vector<RequestPointer> own_saves_;
  // Loads and step, and samples of the models.
  std::pair<std::pair<std::int64_t, std::int64_t>, Samples> last_unnamed_;
};

}  // namespace shardkeep
